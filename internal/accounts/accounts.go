// Package accounts asks the host's name service about users and groups.
//
// Package os/user does that only when it is built with cgo. In a static program it
// reads /etc/passwd and /etc/group, and would miss every user of a directory such as
// LDAP. So we ask getent and id, and use os/user only on a host without getent.
package accounts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// ErrUnknown means that the name service has no such user or group. A directory that
// is down can look the same.
var ErrUnknown = errors.New("the name service does not know it")

const patience = 30 * time.Second

// Account is a line of the user database.
type Account struct {
	Name, Home, Shell string
	UID, GID          uint32
}

// IsNumber reports whether text is meant as an id, and not as a name.
func IsNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

// ParseID reads a uid or gid.
func ParseID(text string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%.40q is no id from 0 to 4294967295", text)
	}
	return uint32(id), nil
}

// Lookup takes a name or a uid.
func Lookup(key string) (Account, error) {
	if IsNumber(key) {
		// The C library would take a number that is too large for a small one.
		uid, err := ParseID(key)
		if err != nil {
			return Account{}, err
		}
		key = fmt.Sprint(uid)
	} else if looksLikeNumber(key) {
		return Account{}, ErrUnknown
	}
	if !hasGetent() {
		return lookupInFiles(key)
	}
	line, err := getent("passwd", key)
	if err == nil {
		return parseAccount(line)
	}
	// Running getent takes several descriptors, where a local user needs only one.
	if errors.Is(err, syscall.EMFILE) {
		if local, localErr := lookupInFiles(key); localErr == nil {
			return local, nil
		}
	}
	return Account{}, err
}

// looksLikeNumber is for what getent would read as an id, such as "+0" or " -1", and for "".
func looksLikeNumber(name string) bool { return strings.Trim(name, "0123456789+- \t\n\v\f\r") == "" }

func parseAccount(line string) (Account, error) {
	fields := strings.Split(line, ":")
	if len(fields) < 7 {
		return Account{}, fmt.Errorf("getent printed %.80q, which is no user", line)
	}
	uid, uidErr := ParseID(fields[2])
	gid, gidErr := ParseID(fields[3])
	// A directory's comment on a user may hold colons.
	home, shell := fields[len(fields)-2], fields[len(fields)-1]
	return Account{fields[0], home, cmp.Or(shell, "/bin/sh"), uid, gid}, errors.Join(uidErr, gidErr)
}

func lookupInFiles(key string) (Account, error) {
	lookup := user.Lookup
	if IsNumber(key) {
		lookup = user.LookupId
	}
	found, err := lookup(key)
	if err != nil {
		return Account{}, unknownOr(err)
	}
	return parseAccount(strings.Join([]string{found.Username, "", found.Uid, found.Gid, "", found.HomeDir, ""}, ":"))
}

func unknownOr(err error) error {
	_, noName := errors.AsType[user.UnknownUserError](err)
	_, noID := errors.AsType[user.UnknownUserIdError](err)
	_, noGroup := errors.AsType[user.UnknownGroupError](err)
	if noName || noID || noGroup || errors.Is(err, fs.ErrNotExist) {
		return ErrUnknown
	}
	return err
}

// Groups returns all that a login would have.
func (a Account) Groups() (gids []uint32, err error) {
	var words []string
	if hasGetent() {
		var line string
		line, err = run("id", "-G", "--", a.Name)
		words = strings.Fields(line)
	} else if words, err = (&user.User{Username: a.Name, Gid: fmt.Sprint(a.GID)}).GroupIds(); errors.Is(err, fs.ErrNotExist) {
		return []uint32{a.GID}, nil
	}
	for _, word := range words {
		gid, parseErr := ParseID(word)
		gids, err = append(gids, gid), errors.Join(err, parseErr)
	}
	return gids, err
}

// LookupGroup takes a name or a gid, which need not be known.
func LookupGroup(key string) (gid uint32, err error) {
	switch {
	case IsNumber(key):
		return ParseID(key)
	case looksLikeNumber(key):
		return 0, ErrUnknown
	case !hasGetent():
		group, err := user.LookupGroup(key)
		if err != nil {
			return 0, unknownOr(err)
		}
		return ParseID(group.Gid)
	}
	line, err := getent("group", key)
	if err != nil {
		return 0, err
	}
	fields := append(strings.Split(line, ":"), "", "")
	return ParseID(fields[2])
}

// find does not rely on PATH alone, which a manager may have been started without.
func find(program string) (string, error) {
	if path, err := exec.LookPath("/usr/bin/" + program); err == nil {
		return path, nil
	}
	return exec.LookPath(program)
}

func hasGetent() bool {
	_, err := find("getent")
	return err == nil
}

func getent(database, key string) (string, error) {
	const notFound = 2
	line, err := run("getent", "--", database, key)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == notFound {
		return "", ErrUnknown
	}
	return line, err
}

// run returns the first line that a program prints.
func run(program string, args ...string) (string, error) {
	path, err := find(program)
	if err != nil {
		return "", fmt.Errorf("ask the name service: %v", err) //nolint:errorlint // an exec.Error stands for a job's program
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, args...).Output()
	if err != nil {
		return "", fmt.Errorf("ask the name service with %s: %w", program, errors.Join(err, ctx.Err()))
	}
	line, _, _ := strings.Cut(string(output), "\n")
	return line, nil
}
