# For .github/workflows, with test-in-tenant.sh in ci/. Sublet's tests run that script, but not this workflow.
#
# The runner needs sublet and kubectl, and a kubeconfig for the host as the ServiceAccount of rbac.yaml. A pod of that
# ServiceAccount needs no kubeconfig. The pull request's code can use those rights, so forks are left out.
name: e2e

on: pull_request

permissions:
  contents: read

concurrency:
  group: e2e-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  test:
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: self-hosted
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - name: Test in a tenant
        # An expression in `run` would become part of the script. In `env` it stays text.
        env:
          NAMESPACE: ci
          POOL: ci
          PR_NUMBER: ${{ github.event.pull_request.number }}
          PR_TITLE: ${{ github.event.pull_request.title }}
        run: exec ci/test-in-tenant.sh make e2e
