apiVersion: v2
name: shop
description: What a team runs in the vcluster that is migrated.
version: 0.1.0
