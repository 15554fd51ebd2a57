// Package taskio counts each task's Lustre and NFS traffic through eBPF.
package taskio

import _ "github.com/cilium/ebpf/link"
