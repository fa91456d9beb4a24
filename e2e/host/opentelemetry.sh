# shellcheck shell=bash
# An OpenTelemetry Collector with the filelog receiver and the debug exporter. Its user is that of upstream's images.

# Prints its image.
cmd_load-opentelemetry() (
  local archives=() image
  require_up
  build_programs opentelemetry
  # Here and not in CI, since it compiles the whole collector.
  require_go
  in_module opentelemetry vet "${GO_FLAGS[@]}" ./...
  # The tag changes with the sources, since the archive is cached by it.
  image=sublet.test/otelcol:$(sources opentelemetry | digest)
  cached "$image" --distroless --user 10001:10001 --entrypoint /otelcol "$PROGRAMS/opentelemetry/bin/otelcol:/otelcol"
  load_everywhere "${archives[@]}"
  echo "$image"
)
