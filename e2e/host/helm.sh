# shellcheck shell=bash disable=SC2153
# What bootstrap charts are tested with: Helm, and an OCI registry.

HELM_VERSION=4.2.0

# Adds their images to the caller's `archives`.
chart_images() {
  local helm=$TOOLS/extras/helm registry=$TOOLS/extras/registry/bin
  [[ -x $helm/bin/helm ]] || conda_install "$helm" "kubernetes-helm=$HELM_VERSION"
  require_version "$HELM_VERSION" "$helm/bin/helm" version --short
  # alpine-docker/helm: Dockerfile, which is on Alpine. Sublet uses none of its other programs.
  cached "docker.io/alpine/helm:$HELM_VERSION" --busybox --directory /apps --entrypoint helm --command --help \
    "$helm/bin/helm:/usr/bin/helm"
  [[ -x $registry/docker-registry ]] || unpack_from_debian_13 "$registry" docker-registry
  cached sublet.test/registry:dev --busybox "$registry/docker-registry:/registry"
}

cmd_load-helm() {
  local archives=()
  require_up
  chart_images
  load_everywhere "${archives[@]}"
}
