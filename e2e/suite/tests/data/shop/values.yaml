volumes: 2
password: first
# Those that the host has allocated.
clusterIP: null
nodePort: null
