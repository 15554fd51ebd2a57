package munge

import (
	"fmt"
	"io"
	"time"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

const (
	magic        = 0x00606d4b
	version      = 4
	headerLength = 11
	// maxBody is far above Slurm's largest payload, the addresses of a step's nodes.
	maxBody = 4 << 20

	typeEncode  = 2
	typeEncoded = 3
	typeDecode  = 4
	typeDecoded = 5

	// The header's retry count lets munged decode a credential again whose
	// answer was lost. It refuses a count above maxRetryCount.
	retryCountOffset = 6
	maxRetryCount    = 5

	daemonDefault = 1
	anyone        = 0xffffffff
)

// hints say how to mend the refusals that a site's set-up causes.
var hints = map[uint8]string{
	14: "the hosts may have different MUNGE keys",
	15: "check that the hosts' clocks agree",
	16: "check that the hosts' clocks agree",
}

func message(kind uint8, body []byte) []byte {
	return pack.Buffer(nil).U32(magic).U8(version).U8(kind).U8(0).Bytes(body)
}

func encodeRequest(payload []byte, ttl time.Duration) []byte {
	body := pack.Buffer{daemonDefault, daemonDefault, daemonDefault, 0} // cipher, MAC, compression, realm
	return message(typeEncode, body.U32(uint32(ttl/time.Second)).U32(anyone).U32(anyone).Bytes(payload))
}

func decodeRequest(credential string) []byte {
	return message(typeDecode, pack.Buffer(nil).String(credential))
}

func readMessage(from io.Reader, want uint8) ([]byte, error) {
	header := make([]byte, headerLength)
	if _, err := io.ReadFull(from, header); err != nil {
		return nil, err
	}
	r := pack.NewReader(header)
	if r.U32() != magic || r.U8() != version || r.U8() != want {
		return nil, fmt.Errorf("%w: header %x is not that of a MUNGE %d reply", pack.ErrMalformed, header, version)
	}
	r.Skip(1) // retry count
	return pack.ReadExactly(from, r.U32(), maxBody)
}

// refusal reads the status that every reply starts with.
func refusal(r *pack.Reader) error {
	code := r.U8()
	text := pack.TrimNUL(r.Take(int(r.U8())))
	if code == 0 || r.Err() != nil {
		return r.Err()
	}
	if hint, ok := hints[code]; ok {
		return fmt.Errorf("%w: %q (%s)", ErrRefused, text, hint)
	}
	return fmt.Errorf("%w: %q (error %d)", ErrRefused, text, code)
}

func parseEncoded(body []byte) (string, error) {
	r := pack.NewReader(body)
	if err := refusal(r); err != nil {
		return "", err
	}
	credential := r.String()
	return credential, r.Err()
}

func parseDecoded(body []byte) (uid uint32, payload []byte, err error) {
	r := pack.NewReader(body)
	if err := refusal(r); err != nil {
		return 0, nil, err
	}
	r.Skip(3)           // cipher, MAC, compression
	r.Skip(int(r.U8())) // realm
	r.Skip(4)           // TTL
	r.Skip(int(r.U8())) // origin address
	r.Skip(8)           // times of encoding and decoding
	uid = r.U32()
	r.Skip(12) // gid, and the uid and gid that may decode
	payload = r.Bytes()
	return uid, payload, r.Err()
}
