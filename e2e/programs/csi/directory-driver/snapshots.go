package main

import (
	"context"
	"io/fs"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// CreateSnapshot copies file by file, so it is consistent only if nothing writes meanwhile.
func (c controller) CreateSnapshot(
	ctx context.Context, request *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	if err := checkParameters(request.Parameters); err != nil {
		return nil, err
	}
	source, err := c.volumes.find(request.SourceVolumeId)
	if err != nil {
		return nil, err
	}
	if err := c.snapshots.create(ctx, request.Name, source); err != nil {
		return nil, err
	}
	size, err := sizeOfFiles(filepath.Join(string(c.snapshots), request.Name))
	if err != nil {
		return nil, err
	}
	return &csi.CreateSnapshotResponse{Snapshot: &csi.Snapshot{
		SnapshotId:     request.Name,
		SourceVolumeId: request.SourceVolumeId,
		SizeBytes:      size,
		CreationTime:   timestamppb.Now(),
		ReadyToUse:     true,
	}}, nil
}

func (c controller) DeleteSnapshot(
	_ context.Context, request *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	return &csi.DeleteSnapshotResponse{}, c.snapshots.remove(request.SnapshotId)
}

func sizeOfFiles(directory string) (size int64, err error) {
	err = filepath.Walk(directory, func(_ string, file fs.FileInfo, err error) error {
		if err == nil && file.Mode().IsRegular() {
			size += file.Size()
		}
		return err
	})
	return size, err
}
