//go:build race

package life_test

const raceDetector = true
