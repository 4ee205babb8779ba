package main

// A tally counts each stream sequence number once, however often it is delivered.
type tally struct {
	seen    []bool
	records int
	sum     uint64
}

func newTally(lastSequence int) *tally {
	return &tally{seen: make([]bool, lastSequence+1)}
}

func (t *tally) add(sequence uint64) {
	if sequence < uint64(len(t.seen)) && !t.seen[sequence] {
		t.seen[sequence] = true
		t.records++
		t.sum += sequence
	}
}
