package main

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// controller answers csi-provisioner and csi-snapshotter.
type controller struct {
	csi.UnimplementedControllerServer
	volumes, snapshots store
}

func (controller) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, call := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
	} {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: call}},
		})
	}
	return response, nil
}

// checkParameters takes one parameter of a class: `fail`, the message with which every request is refused.
func checkParameters(parameters map[string]string) error {
	if message, ok := parameters["fail"]; ok {
		return status.Error(codes.InvalidArgument, message)
	}
	if len(parameters) > 0 {
		return status.Errorf(codes.InvalidArgument, "unknown parameters: %v", parameters)
	}
	return nil
}
