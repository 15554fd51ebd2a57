package wire

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFramesOfMPIReadWhole(t *testing.T) {
	var operations []Operation
	for _, frame := range goldenFrames(t, "protocol-v2-mpi.txt") {
		message := map[frameType]any{frameRequest: new(Request), frameReply: new(Reply), frameStep: new(StepState)}[frame.kind]
		require.NoError(t, json.Unmarshal(frame.payload, message))
		again, err := json.Marshal(message)
		require.NoError(t, err)
		assert.JSONEq(t, string(frame.payload), string(again))
		if request, isRequest := message.(*Request); isRequest {
			operations = append(operations, request.Op)
		}
	}
	assert.Equal(t, []Operation{OpLaunch, OpAwaitRound, OpDeliverRound}, operations)
}
