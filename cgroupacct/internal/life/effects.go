package life

import (
	"errors"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// Action is what an [Effect] does. A later manager can repeat each safely.
type Action uint8

// Each of these may block, and ends with a [Done]. One is under way at a time.
const (
	Save        Action = iota + 1 // write the state, with those of the attendants and the accounting
	Contain                       // make the cgroups
	StartKeeper                   // and connect to it
	Attend                        // have the attendants join
	Listen                        // let them hear from the keeper
	Launch                        // make room for the tasks, and send the plan
	Connect                       // hear all that the keeper knows, or prove that it has gone
	Reclaim                       // find the cgroups again
	Account                       // pass the keeper's news on to the accounting
	Pause                         // tell the attendants of a suspension, and freeze if the keeper cannot
	MatchPause                    // the same, for whichever way the keeper has the step
	Freeze                        // ask the keeper to suspend or resume
	Limit                         // change the limits
	Deposit                       // give the keeper a copy of the state
	Collect                       // wait until a job's steps have been removed
	Read                          // kill what the keeper did not, and take the last reading
	Conclude                      // tell the attendants of the last exits
	Summarize                     // make the record
	SaveRecord                    // write it for good
	Dismiss                       // end the keeper, and learn how it died
	Store
	End    // call each attendant's End
	Remove // the cgroups, and then the state
	Detach // leave the attendants to the next manager
)

// None of these blocks.
const (
	Ask      Action = iota + Detach + 1 // make the wish's request; [Answered] follows
	Answer                              // return Err to whoever had the wish
	Sleep                               // [Woke] follows, in place of any earlier one
	Announce                            // Start or Recover returns Err
	Settle                              // Wait returns Err, and the record
	LetGo                               // free all that the manager holds; no event may follow
)

// Blocks reports whether a [Done] follows the action.
func (a Action) Blocks() bool { return a <= Detach }

// Effect is an action with what it needs.
type Effect struct {
	Action Action
	// State is given to each action that blocks, and is the effect's own. Only for
	// those that save, conclude or summarize does it have the tasks.
	State Saved
	Wish  Wish
	Err   error

	Suspend     bool             // for Pause and MatchPause
	Again       bool             // for Attend: an earlier manager has, and no failure may harm the step
	Durable     bool             // for Save: it must outlast a power cut
	KeeperLives bool             // for Reclaim and Dismiss
	Launched    bool             // for Account: no more tasks will start
	News        []wire.TaskState // for Account
	Verdict     Verdict          // for Summarize
	For         time.Duration    // for Sleep
}

// Event is something that has happened to a step.
type Event interface{ isEvent() }

type (
	// Begun is the first event of a new step.
	Begun struct{}
	// Found is the first event of one that an earlier manager has left.
	Found struct {
		Disk        Disk
		HasRebooted bool
	}
	// TaskNews and StepNews are the keeper's frames.
	TaskNews wire.TaskState
	// StepNews follows all the TaskNews that led to it.
	StepNews wire.StepState
	// KeeperGone says that the connection to the keeper has ended.
	KeeperGone struct{}
	// Wish is a request for the keeper, or a change of limits. One with an ID gets an Answer.
	Wish struct {
		ID      uint64
		Request wire.Request
		Limits  *cgroupacct.Limits
	}
	// Answered has the keeper's reply to a wish.
	Answered struct {
		Wish Wish
		Err  error
	}
	// Woke ends a Sleep.
	Woke struct{}
	// Interrupted says that the context of Start or Recover has ended.
	Interrupted struct{ Cause error }
	// Closed says that the supervisor is being closed.
	Closed struct{ AsIfKilled bool }
)

// Disk says what the state directory had.
type Disk uint8

// What it can have.
const (
	Whole   Disk = iota
	Missing      // nothing
	Torn         // a state that cannot be read
	Marked       // a record that cannot be read, and perhaps a state
)

// ErrKeeperSilent is the answer to a stop that the keeper did not take within the grace.
var ErrKeeperSilent = errors.New("the step's keeper does not answer")

func (Begun) isEvent()       {}
func (Found) isEvent()       {}
func (Done) isEvent()        {}
func (TaskNews) isEvent()    {}
func (StepNews) isEvent()    {}
func (KeeperGone) isEvent()  {}
func (Wish) isEvent()        {}
func (Answered) isEvent()    {}
func (Woke) isEvent()        {}
func (Interrupted) isEvent() {}
func (Closed) isEvent()      {}

// Done ends an action that blocks, with whatever that has found out.
type Done struct {
	Err error
	At  time.Time // by the step's clock

	Keeper     proc.Process // from StartKeeper and Connect
	IsVersion1 bool         // from Connect, as are the next two
	KeeperGone bool
	Deposit    *Saved

	CgroupDir  string            // from Contain
	Attendants map[string][]byte // from Save, as is Accounting
	Accounting []byte
	Incomplete []string          // from any action
	Limits     cgroupacct.Limits // from Limit

	Death    Death  // from Dismiss
	OOMKills uint64 // from Read
	Record   []byte // from Summarize
	IsMarked bool   // from a SaveRecord that failed: no later manager will make another
}

// Death is what is known of how a keeper ended.
type Death struct {
	Status    string // such as "signal: killed"; only its parent learns that
	LastWords string
}
