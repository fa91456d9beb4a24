package main

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func (c controller) CreateVolume(
	ctx context.Context, request *csi.CreateVolumeRequest,
) (*csi.CreateVolumeResponse, error) {
	if err := checkParameters(request.Parameters); err != nil {
		return nil, err
	}
	for _, capability := range request.VolumeCapabilities {
		if capability.GetBlock() != nil {
			return nil, status.Error(codes.InvalidArgument, "a directory cannot be a block device")
		}
	}
	source, err := c.findSource(request.VolumeContentSource)
	if err != nil {
		return nil, err
	}
	if err := c.volumes.create(ctx, request.Name, source); err != nil {
		return nil, err
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{
		VolumeId: request.Name,
		// Nothing enforces it.
		CapacityBytes: request.CapacityRange.GetRequiredBytes(),
		ContentSource: request.VolumeContentSource,
		// The node that the scheduler selected, if it did: such a volume is tied to its node, as a local disk is.
		AccessibleTopology: request.AccessibilityRequirements.GetRequisite(),
	}}, nil
}

func (c controller) findSource(source *csi.VolumeContentSource) (string, error) {
	if snapshot := source.GetSnapshot(); snapshot != nil {
		return c.snapshots.find(snapshot.SnapshotId)
	}
	if volume := source.GetVolume(); volume != nil {
		return c.volumes.find(volume.VolumeId)
	}
	return "", nil
}

func (c controller) DeleteVolume(
	_ context.Context, request *csi.DeleteVolumeRequest,
) (*csi.DeleteVolumeResponse, error) {
	return &csi.DeleteVolumeResponse{}, c.volumes.remove(request.VolumeId)
}
