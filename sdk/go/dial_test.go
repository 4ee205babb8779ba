package weirgate

import "testing"

// It makes no call, since whatever listens at the default address is not this test's.
func TestTheDefaultAddressHasNoSchemeSoACAMakesItTLS(t *testing.T) {
	for _, hasCA := range []bool{false, true} {
		list, err := parseServers(defaultServer, hasCA)
		if err != nil || list.usesTLS != hasCA {
			t.Errorf("with hasCA %v: got %+v, %v", hasCA, list, err)
		}
	}
}
