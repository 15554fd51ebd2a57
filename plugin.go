package jobstep

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// APILevel is the newest plugin API that this library offers. A [Registry]
// accepts plugins written for any level from 1 up to it.
const APILevel = 1

// PluginType is a family of interchangeable plugins whose constructors return
// a T. The package that defines T declares one, and anyone can declare more.
type PluginType[T any] struct {
	Name string // such as "jobacct_gather"
	Key  string // configuration key that selects a plugin; "" if there is none
}

// PluginInfo describes a plugin.
type PluginInfo struct {
	Type        string // filled in by [PluginType.Plugin]
	Name        string // such as "cgroup": letters, digits, '_' and '-'
	Description string
	APILevel    int // the [APILevel] that the plugin was written for
	Priority    int // automatic choice tries higher first, and never a negative one
}

// String returns "type/name".
func (i PluginInfo) String() string { return i.Type + "/" + i.Name }

// Plugin is a named constructor, made by [PluginType.Plugin].
type Plugin struct {
	info PluginInfo
	open opener
}

// Info describes the plugin.
func (p Plugin) Info() PluginInfo { return p.info }

// opener lets one list hold constructors of different result types.
type opener interface{ isNil() bool }

type typedOpener[T any] func(context.Context, *Conf) (T, error)

func (f typedOpener[T]) isNil() bool { return f == nil }

// Plugin makes a plugin of this type. open may be given a nil Conf, which reads
// as empty. It returns [Decline] where the plugin does not suit this host.
func (t PluginType[T]) Plugin(info PluginInfo, open func(ctx context.Context, conf *Conf) (T, error)) Plugin {
	info.Type = t.Name
	return Plugin{info, typedOpener[T](open)}
}

// ErrDeclined matches the errors that [Decline] makes.
var ErrDeclined = errors.New("plugin declined")

// Decline returns the error by which a constructor says that its plugin does
// not suit this host, so that automatic choice tries the next one. Any other
// error ends the choice. The result reads as reason and wraps it.
func Decline(reason error) error {
	if reason == nil {
		return ErrDeclined
	}
	return declined{reason}
}

type declined struct{ reason error }

func (d declined) Error() string   { return d.reason.Error() }
func (d declined) Unwrap() []error { return []error{d.reason, ErrDeclined} }

// Choice says which plugin was chosen, and why.
type Choice struct {
	Plugin PluginInfo
	// Named is true if the configuration asked for Plugin by name.
	Named bool
	// Declined has an error for each plugin that was tried before it.
	Declined []error
}

// String returns the plugin's name and the reason for it, on one line.
func (c Choice) String() string {
	if c.Named {
		return c.Plugin.String() + " (configured)"
	}
	reason := "chosen automatically"
	for _, err := range c.Declined {
		reason += "; not " + strings.Join(strings.Fields(err.Error()), " ")
	}
	return fmt.Sprintf("%s (%s)", c.Plugin, reason)
}
