package weirgate_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

const secret = "a-secret-of-some-length"

func writeFile(t *testing.T, content []byte) string {
	file := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, content, 0o600))
	return file
}

func selfSigned(t *testing.T) (certificateFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), BasicConstraintsValid: true,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	return writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})),
		writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}))
}

func TestTheEnvironmentGivesAccessAndAnOptionOverridesIt(t *testing.T) {
	certificate, key := selfSigned(t)
	tokens := writeFile(t, fmt.Appendf(nil, "[[token]]\nname = 'app'\nsecret = '%s'\nroles = ['write']\n", secret))
	server := startServer(t, "--tls-cert", certificate, "--tls-key", key, "--tokens", tokens)
	t.Setenv("WEIRGATE_SERVER", "https://"+server.address)
	t.Setenv("WEIRGATE_TOKEN", secret)
	t.Setenv("WEIRGATE_TLS_CA", certificate)
	produce := func(servers string, options ...weirgate.Option) error {
		_, err := connect(t, servers, options...).Produce(t.Context(), "s", weirgate.NewRecord{})
		return err
	}
	check(t, produce(""))
	failsWith(t, produce("", weirgate.WithToken("")), weirgate.ErrUnauthenticated)
	check(t, produce(server.address))
	failsWith(t, produce("", weirgate.WithTLSCA("")), weirgate.ErrUnavailable)
	_, err := weirgate.NewClient("http://" + server.address)
	failsWith(t, err, weirgate.ErrInvalidArgument)
	err = produce("http://"+server.address, weirgate.WithTLSCA(""))
	failsWith(t, err, weirgate.ErrInvalidArgument)
	if !strings.Contains(err.Error(), "https://") {
		t.Fatalf("it does not suggest https: %v", err)
	}
}

func TestATokenIsNeverPrinted(t *testing.T) {
	option := weirgate.WithToken(secret)
	_, badToken := weirgate.NewClient("", weirgate.WithToken(secret+"\x00"))
	failsWith(t, badToken, weirgate.ErrInvalidArgument)
	_, inAddress := weirgate.NewClient("http://app:" + secret + "@127.0.0.1")
	failsWith(t, inAddress, weirgate.ErrInvalidArgument)
	for _, value := range []any{option, connect(t, "", option), badToken, inAddress} {
		if text := fmt.Sprintf("%v %+v %#v", value, value, value); strings.Contains(text, secret) {
			t.Errorf("it shows in %s", text)
		}
	}
}
