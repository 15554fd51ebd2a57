package life

// Peers places this node among those of an MPI job on several, and is otherwise zero.
//
// The barriers do not pass through [Next], since the keeper holds all their state. They
// are carried from Listen on. Conclude tells the other nodes how this one's part has
// ended, and End waits for that, so a manager that dies before then leaves it to the next.
type Peers struct {
	Node  int `json:"node"`
	Nodes int `json:"nodes"`
}
