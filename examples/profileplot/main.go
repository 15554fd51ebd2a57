// Command profileplot draws a JSON Lines profile: each task's memory, CPU, I/O,
// metadata calls and wait for storage over time.
//
//	profileplot [-step JOB.STEP] <profile.jsonl >profile.svg
package main

import (
	"flag"
	"io"
	"log"
	"maps"
	"os"
	"slices"

	"github.com/jobstep/jobstep"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

// maxLegend is the most lines that a legend names; more would hide the plot.
const maxLegend = 8

func main() {
	log.SetFlags(0)
	log.SetPrefix("profileplot: ")
	var step jobstep.StepID
	flag.TextVar(&step, "step", step, "the `JOB.STEP` to draw, if the profile has several")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatal("usage: profileplot [-step JOB.STEP] <profile.jsonl >profile.svg")
	}
	p, err := readProfile(os.Stdin, step)
	if err != nil {
		log.Fatal(err)
	}
	if p.torn > 0 {
		log.Printf("passed over %d lines that are no whole sample", p.torn)
	}
	if err := p.draw(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func (p *profile) draw(w io.Writer) error {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	type panel struct {
		label string
		lines lines
	}
	panels := []panel{{"memory, MiB", p.memory}, {"CPU, cores", p.cpu}, {"network I/O, MiB/s", p.traffic}}
	if len(p.wait) > 0 {
		panels = append(panels, panel{"storage wait, s/s", p.wait})
	}
	if len(p.metadata) > 0 {
		panels = append(panels, panel{"metadata calls/s", p.metadata})
	}
	if p.usesBlock {
		panels = append(panels, panel{"disk I/O, MiB/s", p.block})
	}
	var rows [][]*plot.Plot
	for _, panel := range panels {
		chart, err := panel.lines.chart(panel.label, p.seconds)
		if err != nil {
			return err
		}
		rows = append(rows, []*plot.Plot{chart})
	}
	rows[0][0].Title.Text = "step " + p.step.String()
	rows[len(rows)-1][0].X.Label.Text = "seconds"

	svg := vgsvg.New(20*vg.Centimeter, vg.Length(len(rows))*4.5*vg.Centimeter)
	page := draw.New(svg)
	page.SetColor(rows[0][0].BackgroundColor)
	page.Fill(page.Path())
	for i, row := range plot.Align(rows, draw.Tiles{Rows: len(rows), Cols: 1, PadY: 2 * vg.Millimeter}, page) {
		rows[i][0].Draw(row[0])
	}
	_, err := svg.WriteTo(w)
	return err
}

func (l lines) chart(label string, seconds float64) (*plot.Plot, error) {
	chart := plot.New()
	chart.Y.Label.Text, chart.Legend.Top = label, true
	if len(l) == 0 {
		chart.Legend.Add("not measured")
	}
	for _, task := range slices.Sorted(maps.Keys(l)) {
		line, err := plotter.NewLine(l[task])
		if err != nil {
			return nil, err
		}
		line.Color = plotutil.Color(task + len(plotutil.DefaultColors))
		chart.Add(line)
		if len(l) <= maxLegend {
			chart.Legend.Add(nameOf(task), line)
		}
	}
	// The legend has the room on the right.
	chart.X.Min, chart.X.Max, chart.Y.Min = 0, max(1.15*seconds, 1), 0
	if chart.Y.Max <= 0 {
		chart.Y.Max = 1
	}
	return chart, nil
}
