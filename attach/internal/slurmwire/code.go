package slurmwire

import (
	"fmt"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// A Code is the result of a request.
type Code int32

// The codes that a client has to tell apart.
const (
	CodeOK             Code = 0
	CodeNotOwner       Code = 1
	CodeBadVersion     Code = 1005
	CodeBadCredential  Code = 1007
	CodeRateLimited    Code = 1804
	CodeAccessDenied   Code = 2002
	CodeUserRefused    Code = 2010
	CodeNoSuchJob      Code = 2017
	CodeJobNotRunning  Code = 2020
	CodeJobFinished    Code = 2021
	CodeJobPending     Code = 2024
	CodeStandby        Code = 2027
	CodeUnsupported    Code = 2036
	CodeNotHetLeader   Code = 2107
	CodeNotConfigless  Code = 2126
	CodeStandbyBackup  Code = 2131
	CodeStepNotRunning Code = 4027
	CodeJobCredential  Code = 5003
	CodeTLSRequired    Code = 13000
)

// CodeReply returns the message that answers a request with code.
func CodeReply(v Version, code Code) Message {
	return Message{Version: v, Type: TypeCode, Body: pack.Buffer(nil).U32(uint32(code))}
}

// IsCode reports whether m is the reply that any request may get in place of its own.
func (m Message) IsCode() bool { return m.Type == TypeCode || m.Type == TypeCodeWithText }

// ParseCode decodes a message for which IsCode holds. The text may be empty.
func ParseCode(m Message) (code Code, text string, err error) {
	r := pack.NewReader(m.Body)
	code = Code(r.U32())
	if m.Type == TypeCodeWithText {
		text = r.String()
	} else {
		expect(r, m, TypeCode)
	}
	return code, text, r.Err()
}

func expect(r *pack.Reader, m Message, want Type) {
	if m.Type != want {
		r.Fail(fmt.Sprintf("its type is %d, not %d", m.Type, want))
	}
}

// bodyOf returns a reader of m's body, which fails if m has another type.
func bodyOf(m Message, want Type) *pack.Reader {
	r := pack.NewReader(m.Body)
	expect(r, m, want)
	return r
}
