package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
)

// CurrentUser returns the calling process's own user and groups.
func CurrentUser() *jobstep.User {
	self := &jobstep.User{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	groups, _ := os.Getgroups() // fails only if they change meanwhile
	for _, gid := range groups {
		self.Groups = append(self.Groups, uint32(gid))
	}
	return self
}

// LookupUser reads "USER" or "USER:GROUP", where each is a name or a number, and
// adds the user's groups as a login would. A number need not have an account: it
// then has no further groups, and by default the group of the same number.
//
// A program that is built without cgo knows only /etc/passwd and /etc/group.
func LookupUser(text string) (*jobstep.User, error) {
	found, err := lookupUser(text)
	if err != nil {
		return nil, fmt.Errorf("supervisor: user %.80q: %w", text, err)
	}
	return found, nil
}

func lookupUser(text string) (*jobstep.User, error) {
	name, group, hasGroup := strings.Cut(text, ":")
	account, err := lookupAccount(name)
	if err != nil {
		return nil, err
	}
	if hasGroup {
		if account.Gid, err = lookupGroup(group); err != nil {
			return nil, err
		}
	}
	numbers := []string{account.Uid, account.Gid}
	if account.Username != "" {
		groups, err := account.GroupIds()
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		numbers = append(numbers, groups...)
	}
	ids := make([]uint32, len(numbers))
	for i, number := range numbers {
		id, err := strconv.ParseUint(number, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("%.40q is past the highest id", number)
		}
		ids[i] = uint32(id)
	}
	return &jobstep.User{UID: ids[0], GID: ids[1], Groups: ids[2:]}, nil
}

func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

func lookupAccount(name string) (*user.User, error) {
	if !isNumber(name) {
		return user.Lookup(name)
	}
	unlisted := &user.User{Uid: name, Gid: name}
	// The C library would take a number that is too large for a small one.
	uid, err := strconv.ParseUint(name, 10, 32)
	if err != nil {
		return nil, fmt.Errorf("%.40q is past the highest id", name)
	}
	account, err := user.LookupId(strconv.FormatUint(uid, 10))
	if _, unknown := errors.AsType[user.UnknownUserIdError](err); unknown || errors.Is(err, fs.ErrNotExist) {
		return unlisted, nil
	}
	return account, err
}

func lookupGroup(name string) (gid string, err error) {
	if isNumber(name) {
		return name, nil
	}
	group, err := user.LookupGroup(name)
	if err != nil {
		return "", err
	}
	return group.Gid, nil
}
