package wire

// The names in a step's state directory that its keeper knows.
const (
	SocketName = "keeper.sock"
	EndingName = "ending.json"
)

// Ending is what a keeper leaves in the state directory if it has to exit before a
// manager has taken the record. It is a stored format.
type Ending struct {
	Version int         `json:"version"` // that of the protocol, whose states these are
	Step    StepState   `json:"step"`
	Tasks   []TaskState `json:"tasks"`
}
