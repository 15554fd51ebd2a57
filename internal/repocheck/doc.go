// Package repocheck has only tests. They check the repository itself: what each
// package may link, the top-level folders, and the Go blocks and links in the docs.
package repocheck
