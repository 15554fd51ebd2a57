package jobstep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// ErrUnknownPlugin means that the registry has no plugin of the name or type
// that was asked for.
var ErrUnknownPlugin = errors.New("unknown plugin")

// Registry is a fixed set of plugins, safe for concurrent use. Plugins are
// opened through their [PluginType], which knows what they return. A nil
// *Registry is empty.
type Registry struct {
	plugins []Plugin // by type, then falling priority, then as given
}

var pluginWord = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

func isPluginWord(s string) bool { return len(s) <= maxNameLength && pluginWord.MatchString(s) }

// NewRegistry checks the plugins and collects them.
func NewRegistry(plugins ...Plugin) (*Registry, error) {
	r := &Registry{}
	for _, p := range plugins {
		switch info := p.info; {
		case p.open == nil || p.open.isNil():
			return nil, fmt.Errorf("jobstep: plugin %q has no constructor: make it with PluginType.Plugin", info)
		case !isPluginWord(info.Type) || !isPluginWord(info.Name):
			return nil, fmt.Errorf("jobstep: plugin %q: a type or name is 1 to 64 letters, digits, _ or -", info)
		case info.APILevel < 1 || info.APILevel > APILevel:
			return nil, fmt.Errorf("jobstep: plugin %s wants API level %d; the choices are 1 to %d", info, info.APILevel, APILevel)
		}
		if _, taken := r.find(p.info.Type, p.info.Name); taken {
			return nil, fmt.Errorf("jobstep: plugin %s is given twice; names taken: %s", p.info, r.choices(p.info.Type))
		}
		r.plugins = append(r.plugins, p)
	}
	slices.SortStableFunc(r.plugins, func(a, b Plugin) int {
		return cmp.Or(cmp.Compare(a.info.Type, b.info.Type), cmp.Compare(b.info.Priority, a.info.Priority))
	})
	return r, nil
}

// Plugins describes every plugin, ordered by type and then by falling priority.
func (r *Registry) Plugins() []PluginInfo {
	if r == nil {
		return nil
	}
	infos := make([]PluginInfo, len(r.plugins))
	for i, p := range r.plugins {
		infos[i] = p.info
	}
	return infos
}

func (r *Registry) ofType(typeName string) []Plugin {
	if r == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.plugins), func(p Plugin) bool { return p.info.Type != typeName })
}

func (r *Registry) find(typeName, name string) (Plugin, bool) {
	for _, p := range r.ofType(typeName) {
		if strings.EqualFold(name, p.info.Name) || strings.EqualFold(name, p.info.String()) {
			return p, true
		}
	}
	return Plugin{}, false
}

func (r *Registry) choices(typeName string) string {
	var names []string
	for _, p := range r.ofType(typeName) {
		names = append(names, p.info.String())
	}
	return cmp.Or(strings.Join(names, ", "), "none registered")
}

// Open runs the constructor of the plugin with the given name, which may be in
// any case and with or without its "type/". It never falls back to another.
func (t PluginType[T]) Open(ctx context.Context, r *Registry, name string, conf *Conf) (T, error) {
	value, _, err := t.openNamed(ctx, r, name, conf)
	if err != nil {
		return value, fmt.Errorf("jobstep: %w", err)
	}
	return value, nil
}

// Choose opens the plugin that conf names under the type's Key. If it names
// none, Choose tries the plugins by priority until one does not decline.
func (t PluginType[T]) Choose(ctx context.Context, r *Registry, conf *Conf) (T, Choice, error) {
	if setting, ok := conf.Lookup(t.Key); ok && setting.Value != "" {
		value, info, err := t.openNamed(ctx, r, setting.Value, conf)
		if err != nil {
			err = fmt.Errorf("jobstep: %w", setting.Wrap(err))
		}
		return value, Choice{Plugin: info, Named: true}, err
	}

	var none T
	var choice Choice
	for _, p := range r.ofType(t.Name) {
		if p.info.Priority < 0 {
			break
		}
		value, err := t.construct(ctx, p, conf)
		if err == nil {
			choice.Plugin = p.info
			return value, choice, nil
		}
		if !errors.Is(err, ErrDeclined) {
			return none, choice, fmt.Errorf("jobstep: %w", err)
		}
		choice.Declined = append(choice.Declined, err)
		// A probe that was cut short says nothing about the host.
		if ctx.Err() != nil {
			return none, choice, fmt.Errorf("jobstep: choosing a %s plugin: %w", t.Name, ctx.Err())
		}
	}
	if len(choice.Declined) == 0 {
		return none, choice, fmt.Errorf("jobstep: %w: no %s plugin is named or open to automatic choice; the choices are: %s",
			ErrUnknownPlugin, t.Name, r.choices(t.Name))
	}
	return none, choice, fmt.Errorf("jobstep: every %s plugin declined: %w", t.Name, errors.Join(choice.Declined...))
}

func (t PluginType[T]) openNamed(ctx context.Context, r *Registry, name string, conf *Conf) (T, PluginInfo, error) {
	p, ok := r.find(t.Name, strings.TrimSpace(name))
	if !ok {
		var none T
		return none, PluginInfo{}, fmt.Errorf("%w %.80q of type %s; the choices are: %s", ErrUnknownPlugin, name, t.Name, r.choices(t.Name))
	}
	value, err := t.construct(ctx, p, conf)
	return value, p.info, err
}

func (t PluginType[T]) construct(ctx context.Context, p Plugin, conf *Conf) (T, error) {
	var none T
	open, ok := p.open.(typedOpener[T])
	if !ok {
		return none, fmt.Errorf("%s: made by another PluginType of the same name: its constructor is a %T, not a %T", p.info, p.open, open)
	}
	value, err := open(ctx, conf)
	if err != nil {
		return none, fmt.Errorf("%s: %w", p.info, err)
	}
	return value, nil
}
