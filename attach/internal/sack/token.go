package sack

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// Claims returns the JSON in the middle of a token, without checking who made it.
func Claims(token string) ([]byte, error) {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 {
		return nil, fmt.Errorf("%w: a token does not have three parts", pack.ErrMalformed)
	}
	claims, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil {
		return nil, fmt.Errorf("%w: a token's claims: %w", pack.ErrMalformed, err)
	}
	return claims, nil
}

// parseSender reads a token that the daemon has verified.
func parseSender(token string) (uid uint32, payload []byte, err error) {
	text, err := Claims(token)
	if err != nil {
		return 0, nil, err
	}
	var claims struct {
		UID     *uint32 `json:"uid"` // a pointer, or a missing uid would be root's
		Context string  `json:"context"`
		Payload []byte  `json:"payload"`
	}
	if err := json.Unmarshal(text, &claims); err != nil {
		return 0, nil, fmt.Errorf("%w: a token's claims: %w", pack.ErrMalformed, err)
	}
	if claims.UID == nil {
		return 0, nil, fmt.Errorf("%w: a token names no sender", pack.ErrMalformed)
	}
	// The same key signs job credentials, which vouch for no message.
	if claims.Context != "sack" && claims.Context != "auth" {
		return 0, nil, fmt.Errorf("%w: a token is for %.20q, and not for a message", pack.ErrMalformed, claims.Context)
	}
	return *claims.UID, claims.Payload, nil
}
