// Package weirgate is the Go client of weirgate, which shares a stream of records among workers, in
// order by key, and answers SQL about them.
//
// Make a [Client], and write with [Client.Produce]. Read in a group with [Client.Work], or in order
// with [Client.Subscribe]. Ask tables with [Query] and [Lookup]. Warnings go to the default logger of [log/slog].
package weirgate

import (
	"cmp"
	"context"
	"os"
	"strings"
	"sync/atomic"
)

// It has no scheme, so that it means TLS if there is a CA.
const defaultServer = "127.0.0.1:7420"

// A Client is a connection to weirgate. Any number of goroutines may share it.
type Client struct {
	router   *router
	servers  string
	isClosed atomic.Bool
}

// An Option is a setting for [NewClient].
type Option func(*access)

type access struct {
	token, caFile string
}

// WithToken gives the token that is sent with every call, in place of WEIRGATE_TOKEN.
func WithToken(token string) Option {
	return func(a *access) { a.token = token }
}

// WithTLSCA names a PEM file of the certificates to trust for https, in place of WEIRGATE_TLS_CA.
// With neither, the system's are trusted. With either, an address with no scheme means https, and http is refused.
func WithTLSCA(file string) Option {
	return func(a *access) { a.caFile = file }
}

// NewClient takes a URL such as "https://gate:7420", or a comma-separated list to fail over among.
// An empty one means WEIRGATE_SERVER, or else "127.0.0.1:7420". It connects when it is first used.
func NewClient(servers string, options ...Option) (*Client, error) {
	access := access{token: os.Getenv("WEIRGATE_TOKEN"), caFile: os.Getenv("WEIRGATE_TLS_CA")}
	for _, option := range options {
		option(&access)
	}
	list, err := parseServers(cmp.Or(servers, os.Getenv("WEIRGATE_SERVER"), defaultServer), access.caFile != "")
	if err != nil {
		return nil, err
	}
	dialing, err := dialOptions(list, access)
	if err != nil {
		return nil, err
	}
	router, err := newRouter(list.addresses, dialing)
	if err != nil {
		return nil, err
	}
	return &Client{router: router, servers: strings.Join(list.addresses, " or ")}, nil
}

// Close ends the connection, and fails the calls that use it. Stop work and close subscriptions first.
func (c *Client) Close() error {
	if c.isClosed.Swap(true) {
		return nil
	}
	if err := c.router.close(); err != nil {
		return errorf(ErrUnknown, "the connection cannot be closed: %w", err)
	}
	return nil
}

// A bearer is a function, so that printing whatever holds it cannot show the token.
type bearer func() string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + b()}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }
