#!/bin/sh
# Claims a tenant for a pull request, runs a command with KUBECONFIG set to it, and lets it go however that ends.
#
#   NAMESPACE=ci POOL=ci PR_NUMBER=12 PR_TITLE='Fix the cart' test-in-tenant.sh make e2e
#
# Whoever opens a pull request chooses its title, so that arrives in a variable and is only ever quoted.
set -eu

: "${NAMESPACE:?name the namespace of the pool}" "${POOL:?name the pool}" "${1:?give the command to run}"
case ${PR_NUMBER:-} in
  '' | *[!0-9]*)
    echo "PR_NUMBER must be the number of the pull request" >&2
    exit 2
    ;;
esac

# With exec, the signal of a cancelled job reaches sublet, which lets the tenant go. The TTL covers a runner that dies.
exec sublet claim --namespace="$NAMESPACE" --ttl="${TTL:-1h}" \
  --label="pull-request=$PR_NUMBER" --annotation="pull-request-title=${PR_TITLE:-}" \
  "$POOL" -- "$@"
