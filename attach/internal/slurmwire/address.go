package slurmwire

import (
	"encoding/json"
	"fmt"
	"math/bits"
	"net/netip"

	"github.com/jobstep/jobstep/attach/internal/hostlist"
	"github.com/jobstep/jobstep/attach/internal/pack"
)

const (
	familyNone = 0
	familyIPv4 = 2
	familyIPv6 = 10
)

// readAddress undoes the byte swap that a little-endian sender applies to
// ports and IPv4 addresses, which were in network order already.
func readAddress(r *pack.Reader) netip.AddrPort {
	var ip netip.Addr
	switch r.U16() {
	case familyNone:
		return netip.AddrPort{}
	case familyIPv4:
		ip, _ = netip.AddrFromSlice(pack.Buffer(nil).U32(bits.ReverseBytes32(r.U32())))
	case familyIPv6:
		ip, _ = netip.AddrFromSlice(r.Bytes())
		if !ip.Is6() {
			r.Fail("an IPv6 address is not 16 bytes long")
		}
	default:
		r.Fail("an address has an unknown family")
	}
	return netip.AddrPortFrom(ip, bits.ReverseBytes16(r.U16()))
}

// AddressRequest asks the controller where the slurmd of each node listens.
func AddressRequest(v Version, nodes []string) Message {
	body := pack.Buffer(nil).U32(0).U32(0).String(hostlist.Compress(nodes))
	return Message{Version: v, Type: TypeAddressRequest, Body: body}
}

// ParseAddressReply returns a MUNGE credential, whose payload is for
// [ParseAddresses], or a token whose claims are for [ParseAddressClaims].
func ParseAddressReply(m Message) (token string, err error) {
	r := bodyOf(m, TypeAddressReply)
	token = r.String()
	return token, r.Err()
}

// ParseAddresses returns addresses by node name, leaving out the nodes that have none.
func ParseAddresses(payload []byte) (map[string]netip.AddrPort, error) {
	r := pack.NewReader(payload)
	addresses := make([]netip.AddrPort, min(r.Count(2), hostlist.MaxHosts))
	for i := range addresses {
		addresses[i] = readAddress(r)
	}
	r.Skip(4) // the count again
	names := expandNodes(r, r.String(), len(addresses))
	if r.Err() != nil {
		return nil, r.Err()
	}
	byName := make(map[string]netip.AddrPort, len(names))
	for i, name := range names {
		if usable(addresses[i]) {
			byName[name] = addresses[i]
		}
	}
	return byName, nil
}

// ParseAddressClaims is [ParseAddresses] for the claims of a token of cred/slurm.
// Those have no addresses before 23.11.8, or in 24.05.0.
func ParseAddressClaims(text []byte) (map[string]netip.AddrPort, error) {
	// The limit is on the text, since decoding takes many times its size.
	if len(text) > maxAddressClaims {
		return nil, fmt.Errorf("%w: its addresses take more than %d bytes", pack.ErrMalformed, maxAddressClaims)
	}
	var claims struct {
		Netcred struct {
			Addrs []struct {
				Name string `json:"name"`
				IP   string `json:"ip"`
				Port uint16 `json:"port"`
			} `json:"addrs"`
		} `json:"netcred"`
	}
	if err := json.Unmarshal(text, &claims); err != nil {
		return nil, fmt.Errorf("%w: %w", pack.ErrMalformed, err)
	}
	byName := make(map[string]netip.AddrPort)
	for _, node := range claims.Netcred.Addrs {
		ip, err := netip.ParseAddr(node.IP)
		address := netip.AddrPortFrom(ip, node.Port)
		if err == nil && usable(address) {
			byName[node.Name] = address
		}
	}
	return byName, nil
}

// maxAddressClaims has room for some 70,000 nodes.
const maxAddressClaims = 4 << 20

func usable(a netip.AddrPort) bool {
	return a.IsValid() && !a.Addr().IsUnspecified() && a.Port() != 0
}

func expandNodes(r *pack.Reader, list string, count int) []string {
	names, err := hostlist.Expand(list)
	if err != nil {
		r.Fail(err.Error())
	} else if len(names) != count {
		r.Fail(fmt.Sprintf("it names %d nodes and describes %d", len(names), count))
	}
	return names
}
