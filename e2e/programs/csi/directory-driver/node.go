package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// node answers a kubelet, in whose mount namespace it must run.
type node struct {
	csi.UnimplementedNodeServer
	name    string
	volumes store
}

func (n node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	here := &csi.Topology{Segments: map[string]string{"kubernetes.io/hostname": n.name}}
	return &csi.NodeGetInfoResponse{NodeId: n.name, AccessibleTopology: here}, nil
}

func (node) NodeGetCapabilities(
	context.Context, *csi.NodeGetCapabilitiesRequest,
) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (n node) NodePublishVolume(
	_ context.Context, request *csi.NodePublishVolumeRequest,
) (*csi.NodePublishVolumeResponse, error) {
	source, err := n.volumes.find(request.VolumeId)
	if err != nil {
		return nil, err
	}
	// After a reboot the target is there, but nothing is mounted on it.
	if isSameDirectory(source, request.TargetPath) {
		return &csi.NodePublishVolumeResponse{}, nil
	}
	if err := os.MkdirAll(request.TargetPath, 0o750); err != nil {
		return nil, err
	}
	options := append([]string{"bind"}, request.VolumeCapability.GetMount().GetMountFlags()...)
	if request.Readonly {
		options = append(options, "ro")
	}
	mount := exec.Command("mount", "--options", strings.Join(options, ","), source, request.TargetPath)
	if output, err := mount.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%w: %s", err, output)
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

func (node) NodeUnpublishVolume(
	_ context.Context, request *csi.NodeUnpublishVolumeRequest,
) (*csi.NodeUnpublishVolumeResponse, error) {
	// EINVAL says that nothing is mounted there.
	err := syscall.Unmount(request.TargetPath, syscall.MNT_DETACH)
	if err == nil || err == syscall.EINVAL {
		err = os.Remove(request.TargetPath)
	}
	if err != nil && !os.IsNotExist(err) {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

func isSameDirectory(one, other string) bool {
	first, firstErr := os.Stat(one)
	second, secondErr := os.Stat(other)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}
