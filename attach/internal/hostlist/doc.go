// Package hostlist reads and writes Slurm's notation for lists of host names,
// such as "login,n[1-3,07-10],r[1-2]n[1-4]".
//
// Order and repeats are kept in both directions, because a node's position in
// a step's list is its identity.
package hostlist
