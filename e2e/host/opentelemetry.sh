# shellcheck shell=bash
# An OpenTelemetry Collector with the filelog receiver and the debug exporter. Its user is that of upstream's images.

# Prints its image.
cmd_load-opentelemetry() (
  local archives=() module=github.com/open-telemetry/opentelemetry-collector-contrib/receiver/filelogreceiver image
  require_up
  build_programs opentelemetry
  image=sublet.test/otelcol:$(required_version opentelemetry "$module")
  cached "$image" --distroless --user 10001:10001 --entrypoint /otelcol "$PROGRAMS/opentelemetry/bin/otelcol:/otelcol"
  load_everywhere "${archives[@]}"
  echo "$image"
)
