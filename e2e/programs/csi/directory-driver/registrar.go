package main

import (
	"context"
	"log"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// registrar answers the kubelet, which calls every socket that appears in its plugins_registry.
type registrar struct {
	registration.UnimplementedRegistrationServer
}

// GetInfo names no endpoint, so the kubelet sends its CSI calls to this same socket.
func (registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	info := &registration.PluginInfo{Type: registration.CSIPlugin, Name: driverName}
	info.SupportedVersions = []string{"1.0.0"}
	return info, nil
}

// NotifyRegistrationStatus ends the program on a failure: its next run makes a new socket, and so a new attempt.
func (registrar) NotifyRegistrationStatus(
	_ context.Context, outcome *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	if !outcome.PluginRegistered {
		log.Fatalf("the kubelet did not register the driver: %s", outcome.Error)
	}
	return &registration.RegistrationStatusResponse{}, nil
}
