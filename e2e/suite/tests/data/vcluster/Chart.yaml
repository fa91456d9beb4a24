apiVersion: v2
name: vcluster-stand-in
description: >-
  A stand-in for vcluster, with none of its code: upstream's control plane under the names, labels and port that
  vcluster has on a host. It has no syncer, so the test creates the copies.
version: 0.1.0
