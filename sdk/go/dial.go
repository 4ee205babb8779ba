package weirgate

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// One row of an answer may have 48 MiB.
const maxResponseBytes = 64 << 20

type serverList struct {
	addresses []string
	usesTLS   bool
}

func parseServers(text string, hasCA bool) (serverList, error) {
	var list serverList
	if strings.ContainsAny(text, "@?") {
		// It is not quoted, as it may hold a secret.
		return list, errorf(ErrInvalidArgument, "a server's address cannot have a user, password or query; give a token with WithToken or WEIRGATE_TOKEN")
	}
	defaultScheme := "http"
	if hasCA {
		defaultScheme = "https"
	}
	for server := range strings.SplitSeq(text, ",") {
		address, usesTLS, ok := parseServer(strings.TrimSpace(server), defaultScheme)
		if !ok {
			return list, errorf(ErrInvalidArgument, "%q is not a server's address; write it as http://HOST:PORT or https://HOST:PORT", server)
		}
		if hasCA && !usesTLS {
			return list, errorf(ErrInvalidArgument, "a CA is given, but http://%s is not encrypted; write https:// for TLS, or leave out WithTLSCA and unset WEIRGATE_TLS_CA for plain HTTP", address)
		}
		if len(list.addresses) > 0 && usesTLS != list.usesTLS {
			return list, errorf(ErrInvalidArgument, "the servers mix http and https, so a failover could drop the encryption; use one for all")
		}
		list = serverList{append(list.addresses, address), usesTLS}
	}
	return list, nil
}

func parseServer(server, defaultScheme string) (address string, usesTLS, ok bool) {
	if !strings.Contains(server, "://") {
		server = defaultScheme + "://" + server
	}
	parsed, err := url.Parse(server)
	if err != nil || parsed.Hostname() == "" || len(parsed.Path) > 1 || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return "", false, false
	}
	port := cmp.Or(parsed.Port(), "7420")
	_, err = strconv.ParseUint(port, 10, 16)
	return net.JoinHostPort(parsed.Hostname(), port), parsed.Scheme == "https", err == nil
}

// dialOptions gives the options that the connections to all the servers share.
func dialOptions(servers serverList, access access) ([]grpc.DialOption, error) {
	transport, err := transportFor(servers, access.caFile)
	if err != nil {
		return nil, err
	}
	options := []grpc.DialOption{
		grpc.WithNoProxy(),
		grpc.WithTransportCredentials(transport),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)),
		// gRPC allows pings no more often than this.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           grpcbackoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 250 * time.Millisecond},
			MinConnectTimeout: 5 * time.Second,
		}),
	}
	if token := strings.TrimSpace(access.token); token != "" {
		if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, errorf(ErrInvalidArgument, "the token has a character that is not printable ASCII; check that it was copied rightly")
		}
		options = append(options, grpc.WithPerRPCCredentials(bearer(func() string { return token })))
	}
	return options, nil
}

func transportFor(servers serverList, caFile string) (credentials.TransportCredentials, error) {
	if !servers.usesTLS {
		return insecure.NewCredentials(), nil
	}
	config := &tls.Config{}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, errorf(ErrInvalidArgument, "the CA file cannot be read (%w); name another with WithTLSCA or WEIRGATE_TLS_CA", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, errorf(ErrInvalidArgument, "the CA file %s has no certificate; give one in PEM form", caFile)
		}
	}
	return credentials.NewTLS(config), nil
}
