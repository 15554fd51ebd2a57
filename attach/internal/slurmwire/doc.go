// Package slurmwire encodes and decodes the messages that a client needs in
// order to attach to a Slurm step. docs/slurm-wire.md gives an overview, and
// testdata/golden has captured messages. Facts marked † were not checked
// against a real daemon.
//
// Everything that differs between protocol versions is in version.go.
//
// # Versions
//
// The versions are 38 (22.05), 40 (23.11), 41 (24.05), 42 (24.11), 43 (25.05),
// 44 (25.11) and 45 (26.05). A daemon accepts up to three earlier ones, but a
// client must use the newest that both know: with an older one, a reattach may
// hang or find no job.†
//
// There is no handshake, so a client repeats its first request in ever older
// versions. A ping would count against a rate limit. A daemon refuses a version
// by closing the connection (22.05, also for a bad credential), with code 1007
// under its own version (24.11), or in HTTP (26.05). Each message is decoded by
// the version in its own header.
//
// To add a release, extend dialects in version.go and save a transcript.
// Version 46 will greet with a digest of the key.†
//
//	sudo internal/lab/slurm-test sid ./attach/internal/slurmwire -test.run Lab -capture /tmp/RELEASE.txt
//
// # Fields
//
// Integers are big-endian, without padding.
//
//	Type     Encoding
//	bytes    u32 length, then the data
//	string   bytes that end in a NUL, which the length counts; length 0 is no
//	         string
//	list     u32 count, then that many u32
//	step id  u64 unique id (from 42 on), u32 job, u32 step, u32 component
//	address  u16 family, then nothing (0), u32 address and u16 port (2), or
//	         bytes and u16 port (10†)
//
// "Unset" is 0xfffffffe, which a client sends as the component. The steps
// 0xfffffffa, 0xfffffffb and 0xfffffffc are interactive, batch and extern. A
// bitmap is a u32 size and, unless that is unset, a string of hex digits.
//
// A little-endian daemon swaps ports and IPv4 addresses once too often:
// 127.0.1.1:17001 arrives as 0002 0101007f 6942. A big-endian one would need
// Config.NodeAddress.†
//
// # Credentials
//
// A local daemon makes and checks them, one exchange for each connection to its
// Unix socket.
//
// A MUNGE message is u32 0x00606d4b, u8 version 4, u8 type, u8 retry count, and
// its body as bytes; package munge has the bodies. A host decodes a credential
// only once, unless the retry count is 1 to 5.
//
// An auth/slurm request is u16 0x2800, u32 length, u32 type and body. The
// length counts all but the first field.
//
//	Type           Body                      Reply
//	64001, create  u32 uid that may verify   string token
//	               (0xffffffff is anyone),
//	               bytes payload
//	64002, verify  string token              u32 0 if valid; anything else, or
//	                                         nothing, if not
//
// A token is a JWT. Once it is verified, its claims give uid and payload;
// context must be sack or auth.
//
// # Messages
//
// A TCP connection carries one request and one reply. Each is a u32 length, and
// then:
//
//	Field                     Type      Value
//	version                   u16       the version times 256
//	flags                     u16       0x40 if there is no credential; other
//	                                    bits mean nothing to a client
//	type                      u16       see below
//	body length               u32
//	nodes to forward to,      u16, u16  0, as the client contacts each node
//	forwarded replies                   itself
//	origin                    address   family 0 in a request
//	authentication plugin     u32       101 for MUNGE, 103 for auth/slurm; left
//	                                    out with flag 0x40
//	credential                string    left out with flag 0x40
//	body
//
// The credential's payload binds it to the message. Its first byte says what
// the rest is:
//
//	Byte  Digest                    Use
//	1     the u16 type alone†       accepted
//	2     32 bytes of               sent and accepted
//	      KangarooTwelve (draft
//	      10) of the body,
//	      customized with the u16
//	      type
//	4     SHA3-256 of the body and  accepted; nodes send it under
//	      then the u16 type         HashPlugin=hash/sha3
//
// After version 38, the controller's replies have no credential, so a client
// cannot tell who wrote them. Reattach replies and exit messages always have
// one.
//
//	Type        Meaning                   Body
//	5021        layout request            step id
//	5022        layout                    u16 present (0 ends the body), string
//	                                      front end, string hostlist, u32 node
//	                                      count, u16 start version, u32 task
//	                                      count, u32 distribution, a list of
//	                                      task ids for each node, and from 40 on
//	                                      more that a client can skip
//	8003        ask the step manager      u8 0, string node; the request goes
//	                                      again to that node's slurmd. A first
//	                                      byte of 1 points to another cluster†
//	3016        address request, from 40  u32 0, u32 0, string hostlist
//	            on
//	3017        addresses                 string: a MUNGE credential whose
//	                                      payload is u32 count, the addresses,
//	                                      u32 count and string hostlist; or
//	                                      under cred/slurm a JWT with
//	                                      netcred.addrs, which a client cannot
//	                                      verify
//	6007        reattach request          see below
//	6008        reattach reply            string node, u32 code, u32 count, list
//	                                      of task ids, list of pids, and each
//	                                      task's argv[0] as a string
//	6003        task exit                 u32 wait status (253 is out of
//	                                      memory†), u32 count, list of task ids,
//	                                      step id
//	2005        steps request             u64 0, step id with the step unset,
//	                                      u16 1. An unset job means all, or from
//	                                      26.05 the one with the unique id
//	2006        steps                     u32 count, u64 time, records (see
//	                                      steps.go), and from 41 the jobs with
//	                                      step managers, whose slurmd has their
//	                                      numbered steps
//	2057        job state request, from   u32 1, u32 job, u32 array index, u32
//	            23.11.5                   component offset
//	2058        job states                u32 count; for each, u32 raw id, u32
//	                                      array id, then index and bitmap or
//	                                      (array id 0) u32 leader, and u32 state
//	4027, 4026  components, in 38         u32 job, no string; the reply starts
//	                                      with a u16 count
//	5005        signal                    step id, two absent strings, u16
//	                                      signal, u16 0
//	2015        configuration request     u32 0, and from 43 u16 0
//	2016        configuration             u32 count; for each file, u8 exists,
//	                                      from 40 a u8, string name, string
//	                                      content
//	8001        code, in reply to         u32 code
//	            anything
//	8002        code with text†           u32 code, string
//
// A node's position in the layout's hostlist is its identity, so the list is
// never sorted.
//
// code.go names the codes. Code 2017 stands for an unknown job, an ended step
// and one that has not started.
//
// A reply may have 64 MiB, 1,048,576 records or 10,000 files; an exit message
// 272 KiB; a greeting 256 bytes; a MUNGE message or a token's addresses 4 MiB;
// any other token 1 MiB.
//
// # Reattach request
//
//	Field                     Versions
//	TLS certificate: no       from 43 on
//	string
//	step id                   all
//	key: string               from 40 on
//	message ports, then I/O   all
//	ports: each a u16 count
//	and that many u16
//	job credential: step id,  38
//	u32 uid, u32 gid, 74
//	zero bytes, u64 Unix
//	time, u32 0, two u32
//	unset, 30 zero bytes
//	key: string, of which     38
//	the node keeps 8 bytes
//
// The job credential is a blank that grants nothing. The node connects back to
// the request's source address, and may do so before it replies.
//
// # Task exit
//
// Each exit message comes on a new connection to the message port, and is
// answered with a signed 8001 of code 0. Without that answer the node sends it
// five or six times, which delays the step, and then writes an error into the
// job's stderr. As anyone can connect to the port, a message counts only if its
// credential is valid, matches its digest, comes from root, SlurmUser or the
// client's own uid, and names the attached step.
//
// # The I/O connection
//
// slurmstepd starts with a greeting: u32 length of the rest, u16 version, u32
// node number, u32 count of stdout streams, u32 count of stderr streams, string
// key. The key is the connection's only proof. A count is 0 if that stream goes
// to files; stderr's is also 0 on a terminal.
//
// Then frames go both ways: u16 type, u16 task id, u16 index of the task on its
// node, and up to 1,024 bytes of data with a u32 length. A frame without data
// ends its stream. A new client first gets the node's last 128 frames or so.
// Slurm's own notices come as a task's stderr.
//
//	Type  Direction      Meaning
//	0     to the node    stdin of one task; the index is not used. Ending it
//	                     ends it for all clients
//	1, 2  from the node  stdout, stderr
//	3     to the node    stdin of all its tasks; never sent
//	4†    both           a connection test; ignored
//
// # Traps
//
//   - A type 3 frame crashes slurmstepd if the tasks read stdin from files. The
//     client sends a type 0 frame for each task.
//   - Tasks that ended before the attach are listed in 6008, but no exit comes
//     for them. The client takes the end of the I/O connection as the end of
//     the node, and calls missing statuses unknown.
//   - An exit can overtake its task's last output. The client acknowledges at
//     once, but holds the event until the task's streams or the connection end.
//   - There is no way to detach, so exits are retried to a closed port. The
//     client acknowledges, and ignores, exits meant for an earlier user of its
//     port.
//   - In a heterogeneous step, task ids and node numbers restart in each
//     component, and an exit does not name its node. The client gives each node
//     its own key, and opens another message port wherever task ids repeat.
//   - A frame holds only 16 bits of a task id. The client finds output's task
//     by the index, and refuses stdin for higher ids.
//   - A slurmstepd from before an upgrade labels exits with a version that it
//     cannot read. The client answers in the layout's start version, if that is
//     lower.
//   - A pending array element is shown under another element's raw id. The
//     client requires the index to match.
//   - A component's offset is merely added to the job's id. The client requires
//     the leader to match.
//   - Before 26.05, asking for a unique id lists every job. The client compares
//     the unique id.
package slurmwire
