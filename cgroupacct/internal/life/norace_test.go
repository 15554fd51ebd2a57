//go:build !race

package life_test

const raceDetector = false
