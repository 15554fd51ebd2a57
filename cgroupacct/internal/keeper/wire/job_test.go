package wire

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// recorded is a connection whose other end has said all that it will.
type recorded struct {
	io.Reader
	io.Writer
}

func (recorded) Close() error { return nil }

func TestJoinLeavesWhatFollowsToTheStepsKeeper(t *testing.T) {
	var sent, want, answered bytes.Buffer
	frames := goldenFrames(t, "protocol-v2-job.txt")
	require.NoError(t, frames[0].writeTo(NewConn(recorded{Writer: &want})))
	for _, frame := range frames[1:] {
		require.NoError(t, frame.writeTo(NewConn(recorded{Writer: &answered})))
	}
	conn := recorded{&answered, &sent}
	require.NoError(t, Join(conn, "batch"))
	assert.Equal(t, want.String(), sent.String())

	req, err := NewConn(conn).ReadRequest()
	require.NoError(t, err)
	assert.Equal(t, OpFollow, req.Op)
	assert.ErrorIs(t, Join(conn, "0"), ErrGone)
}
