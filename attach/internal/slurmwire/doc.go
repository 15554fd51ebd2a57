// Package slurmwire encodes and decodes the messages that a client needs in
// order to attach to a Slurm step. docs/slurm-wire.md describes them.
//
// Everything that differs between protocol versions is in version.go.
package slurmwire
