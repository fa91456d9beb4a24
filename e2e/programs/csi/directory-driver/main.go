// A CSI driver for tests. Its volumes are directories that every node sees, as it would see network storage.
package main

import (
	"flag"
	"log"
	"net"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

func main() {
	root := flag.String("directory", "", "where volumes and snapshots are kept; the same path on every node")
	socket := flag.String("socket", "", "where to listen; on a node, in the kubelet's plugins_registry")
	name := flag.String("node", "", "serve the kubelet of this node, not the sidecars")
	flag.Parse()
	if *root == "" || *socket == "" {
		log.Fatal("--directory and --socket are required")
	}
	volumes, snapshots := store(filepath.Join(*root, "volumes")), store(filepath.Join(*root, "snapshots"))

	server := grpc.NewServer()
	csi.RegisterIdentityServer(server, identity{})
	if *name == "" {
		csi.RegisterControllerServer(server, controller{volumes: volumes, snapshots: snapshots})
	} else {
		csi.RegisterNodeServer(server, node{name: *name, volumes: volumes})
		registration.RegisterRegistrationServer(server, registrar{})
	}
	listener, err := listen(*socket)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(server.Serve(listener))
}

// listen replaces the socket that an earlier run left.
func listen(socket string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(socket), 0o750); err != nil {
		return nil, err
	}
	if err := os.Remove(socket); err != nil && !os.IsNotExist(err) {
		return nil, err
	}
	return net.Listen("unix", socket)
}
