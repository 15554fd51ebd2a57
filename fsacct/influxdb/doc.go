// Package influxdb is the profile sink acct_gather_profile/influxdb. It reads
// Slurm's ProfileInfluxDB keys and speaks the write API of InfluxDB 1.x.
//
// Every metric becomes a measurement of its own name, with exact integers. File
// system traffic is also written as Reads, ReadMB, Writes and WriteMB, which
// dashboards made for Slurm read.
package influxdb
