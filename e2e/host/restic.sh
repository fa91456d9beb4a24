# shellcheck shell=bash disable=SC2153
# What backups are tested with: rclone's S3 server, and restic.

RESTIC_VERSION=0.18.1

# Adds their images to the caller's `archives`.
backup_images() {
  local rclone=$TOOLS/extras/rclone restic=$TOOLS/extras/restic
  [[ -x $rclone/bin/rclone ]] || conda_install "$rclone" rclone
  cached sublet.test/rclone:dev --busybox "$rclone/bin/rclone:/rclone"
  [[ -x $restic/bin/restic ]] || conda_install "$restic" "restic=$RESTIC_VERSION"
  require_version "$RESTIC_VERSION" "$restic/bin/restic" version
  # restic/restic: docker/Dockerfile.release, which is on Alpine. Sublet does not use its entrypoint, a script.
  cached "docker.io/restic/restic:$RESTIC_VERSION" --busybox --entrypoint /usr/bin/restic \
    "$restic/bin/restic:/usr/bin/restic"
}

cmd_load-restic() {
  local archives=()
  require_up
  backup_images
  load_everywhere "${archives[@]}"
  ln -sf "$TOOLS"/extras/{rclone/bin/rclone,restic/bin/restic} "$TOOLS/bin/"
  load_postgresql
}
