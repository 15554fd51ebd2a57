package systemd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	sdbus "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/syncx"
)

const systemdName = "org.freedesktop.systemd1"

// buses talks to systemd's managers, on connections that end with a context. They
// are not go-systemd's, which leaks a goroutine if the context ends as it connects.
type buses struct {
	ctx   context.Context
	uid   int
	conns map[int]*dbus.Conn // by manager
}

func newBuses(ctx context.Context, uid int) *buses { return &buses{ctx, uid, map[int]*dbus.Conn{}} }

// reaches is false for the units of another user's manager, and of root's.
func (b *buses) reaches(u unit) bool {
	isOurUserManager := u.manager == b.uid && b.uid != 0
	return u.manager == systemManager || isOurUserManager
}

// call calls a method of one of a manager's objects, which path names below the
// manager's own, and stores what it returns in result.
func (b *buses) call(manager int, path, method string, result any, args ...any) error {
	conn, err := b.connection(manager)
	if err != nil {
		return err
	}
	object := conn.Object(systemdName, dbus.ObjectPath("/org/freedesktop/systemd1"+path))
	return object.CallWithContext(b.ctx, method, 0, args...).Store(result)
}

func (b *buses) connection(manager int) (*dbus.Conn, error) {
	if conn := b.conns[manager]; conn != nil {
		return conn, nil
	}
	dial := b.dialUser
	if manager == systemManager {
		dial = b.dialSystem
	}
	conn, err := dial()
	if err == nil {
		b.conns[manager] = conn
	}
	return conn, err
}

func (b *buses) identity() dbus.Auth { return dbus.AuthExternal(strconv.Itoa(b.uid)) }

// dialSystem lets root do without a bus, as systemctl does.
func (b *buses) dialSystem() (*dbus.Conn, error) {
	conn, busErr := dbus.ConnectSystemBus(dbus.WithContext(b.ctx), dbus.WithAuth(b.identity()))
	if busErr == nil {
		return conn, nil
	}
	busErr = fmt.Errorf("connect to the system bus: %w", busErr)
	if b.uid != 0 {
		return nil, busErr
	}
	conn, err := dbus.Dial("unix:path=/run/systemd/private", dbus.WithContext(b.ctx))
	if err != nil {
		return nil, busErr
	}
	if err := conn.Auth([]dbus.Auth{b.identity()}); err != nil {
		_ = conn.Close()
		return nil, busErr
	}
	return conn, nil
}

// dialUser never launches a bus, as the D-Bus library would where it finds none.
func (b *buses) dialUser() (*dbus.Conn, error) {
	address := os.Getenv("DBUS_SESSION_BUS_ADDRESS")
	if dir := os.Getenv("XDG_RUNTIME_DIR"); address == "" && dir != "" {
		address = "unix:path=" + dbus.EscapeBusAddressValue(dir+"/bus")
	}
	if address == "" {
		return nil, errors.New("there is no $XDG_RUNTIME_DIR/bus and no $DBUS_SESSION_BUS_ADDRESS")
	}
	return dbus.Connect(address, dbus.WithContext(b.ctx), dbus.WithAuth(b.identity()))
}

// properties returns those that belong to the unit's type.
func (b *buses) properties(u unit) (map[string]any, error) {
	properties, err := b.propertiesIn(u, u.kind())
	if err != nil && u.manager != systemManager {
		return nil, failure.Mendable{
			Problem: "the user manager does not answer: " + err.Error(),
			Remedy:  "install libpam-systemd and dbus-user-session and log in again (su and sudo -u are no logins)",
		}
	}
	return properties, err
}

// propertiesIn returns a unit's properties in one of its D-Bus interfaces.
func (b *buses) propertiesIn(u unit, kind string) (map[string]any, error) {
	var variants map[string]dbus.Variant
	err := b.call(u.manager, "/unit/"+sdbus.PathBusEscape(u.name), "org.freedesktop.DBus.Properties.GetAll", &variants, systemdName+"."+kind)
	properties := make(map[string]any, len(variants))
	for name, variant := range variants {
		properties[name] = variant.Value()
	}
	return properties, err
}

// defaultTasksMax returns the limit of a unit that sets none.
func (b *buses) defaultTasksMax(manager int) (limit uint64, err error) {
	err = b.call(manager, "", "org.freedesktop.DBus.Properties.Get", &limit, systemdName+".Manager", "DefaultTasksMax")
	return limit, err
}

// startTransientUnit accepts a unit that exists: an earlier request that was
// given up may have made it.
func (b *buses) startTransientUnit(u unit, properties []sdbus.Property) error {
	var job dbus.ObjectPath
	err := b.call(u.manager, "", systemdName+".Manager.StartTransientUnit", &job, u.name, "replace", properties, []sdbus.PropertyCollection{})
	if busErr, ok := errors.AsType[dbus.Error](err); ok && busErr.Name == systemdName+".UnitExists" {
		return nil
	}
	return err
}

// awaitActive polls, which spares a subscription to every signal of the manager.
func (b *buses) awaitActive(u unit) error {
	pause := syncx.Backoff{First: 2 * time.Millisecond, Max: 100 * time.Millisecond}
	for {
		properties, err := b.propertiesIn(u, "Unit")
		if err != nil || properties["ActiveState"] == "active" {
			return err
		}
		// systemd forgets a transient unit soon after it has failed.
		if properties["ActiveState"] == "failed" || properties["LoadState"] == "not-found" {
			return fmt.Errorf("%s failed to start, and the journal says why", u.name)
		}
		if err := pause.Wait(b.ctx); err != nil {
			return err
		}
	}
}

func (b *buses) close() {
	for _, conn := range b.conns {
		_ = conn.Close()
	}
}
