package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A store is a directory of volumes or of snapshots, each named by its ID. The driver has no other state.
type store string

// path checks the ID, since that of a PV which was written by hand could be anything.
func (s store) path(id string) (string, error) {
	if id == "" || strings.HasPrefix(id, ".") || strings.Contains(id, "/") {
		return "", status.Errorf(codes.InvalidArgument, "%q is not an ID of this driver", id)
	}
	return filepath.Join(string(s), id), nil
}

func (s store) find(id string) (string, error) {
	path, err := s.path(id)
	if err != nil {
		return "", err
	}
	if _, err = os.Stat(path); os.IsNotExist(err) {
		return "", status.Errorf(codes.NotFound, "%s does not exist", id)
	}
	return path, err
}

// create makes a copy of source, or an empty directory if source is "". It appears whole or not at all, so a call
// that is repeated never writes over a volume in use.
func (s store) create(ctx context.Context, id, source string) error {
	if _, err := s.find(id); status.Code(err) != codes.NotFound {
		return err
	}
	if err := os.MkdirAll(string(s), 0o750); err != nil {
		return err
	}
	partial, err := os.MkdirTemp(string(s), ".partial-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	// A pod with no fsGroup can write too, whatever its user.
	if err := os.Chmod(partial, 0o777); err != nil {
		return err
	}
	if source != "" {
		command := exec.CommandContext(ctx, "cp", "--archive", "--no-target-directory", source, partial)
		if output, err := command.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
	}
	return os.Rename(partial, filepath.Join(string(s), id))
}

func (s store) remove(id string) error {
	path, err := s.path(id)
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
