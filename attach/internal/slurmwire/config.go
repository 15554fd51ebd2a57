package slurmwire

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// MaxConfigFiles is the most files in a configuration that a controller sends.
const MaxConfigFiles = 10_000

// ConfigRequest asks the controller of a configless cluster for its files.
func ConfigRequest(v Version) Message {
	body := pack.Buffer(nil).U32(0) // no flags
	if v.dialect().configPort {
		body = body.U16(0)
	}
	return Message{Version: v, Type: TypeConfigRequest, Body: body}
}

// ParseConfig returns the contents of the files that exist, by name. A name is
// never a path, so the files can be written to one directory.
func ParseConfig(m Message) (map[string]string, error) {
	const leastFileSize = 9
	r := bodyOf(m, TypeConfigReply)
	count := r.Count(leastFileSize)
	if count > MaxConfigFiles {
		r.Fail(fmt.Sprintf("it has more than %d files", MaxConfigFiles))
	}
	files := make(map[string]string)
	for i := 0; i < count && r.Err() == nil; i++ {
		exists := r.U8() != 0
		if m.Version.dialect().configScripts {
			r.Skip(1) // whether the file is a program
		}
		name, content := r.String(), r.String()
		isPlainName := filepath.IsLocal(name) && !strings.Contains(name, "/")
		if exists && isPlainName {
			files[name] = content
		}
	}
	if r.Err() != nil {
		return nil, r.Err()
	}
	return files, nil
}
