// Command listapi prints the exported API of the module in the working directory,
// one line for each thing that a program can use.
package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
)

func main() {
	list := exec.Command("go", "list", "-export", "-f", `{{if ne .Name "main"}}{{.ImportPath}} {{.Export}}{{end}}`, "./...")
	list.Stderr = os.Stderr
	packages, err := list.Output()
	if err != nil {
		log.Fatal(err)
	}
	for line := range strings.Lines(string(packages)) {
		path, export, _ := strings.Cut(strings.TrimSpace(line), " ")
		if export == "" || slices.Contains(strings.Split(path, "/"), "internal") {
			continue
		}
		openExport := func(string) (io.ReadCloser, error) { return os.Open(export) }
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", openExport).Import(path)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("package %s\n", path)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				printObject(object)
			}
		}
		fmt.Println()
	}
}

func printObject(object types.Object) {
	qualify := func(other *types.Package) string {
		if other == object.Pkg() {
			return ""
		}
		return other.Name()
	}
	prefix := object.Pkg().Name() + ": "
	named, isNamed := object.Type().(*types.Named)
	switch object := object.(type) {
	case *types.Const:
		fmt.Printf("%s%s = %s\n", prefix, types.ObjectString(object, qualify), object.Val().ExactString())
		return
	case *types.TypeName:
		if isNamed && !object.IsAlias() {
			for _, line := range describeType(named, qualify) {
				fmt.Println(prefix + line)
			}
			return
		}
	}
	fmt.Println(prefix + types.ObjectString(object, qualify))
}

// describeType returns a line for the type, and one for each field and method.
func describeType(named *types.Named, qualify types.Qualifier) []string {
	head := "type " + types.TypeString(named, qualify)
	var lines []string
	var receiver types.Type = types.NewPointer(named)
	switch underlying := named.Underlying().(type) {
	case *types.Struct:
		if types.Comparable(named) {
			lines = append(lines, head+" struct (comparable)")
		} else {
			lines = append(lines, head+" struct")
		}
		for i := range underlying.NumFields() {
			if field := underlying.Field(i); field.Exported() {
				line := fmt.Sprintf("%s, field %s %s %s", head, field.Name(), types.TypeString(field.Type(), qualify), underlying.Tag(i))
				lines = append(lines, strings.TrimSpace(line))
			}
		}
	case *types.Interface:
		lines = append(lines, head+" interface")
		receiver = named
	default:
		lines = append(lines, head+" "+types.TypeString(underlying, qualify))
	}
	for method := range types.NewMethodSet(receiver).Methods() {
		if method.Obj().Exported() {
			lines = append(lines, types.ObjectString(method.Obj(), qualify))
		}
	}
	return lines
}
