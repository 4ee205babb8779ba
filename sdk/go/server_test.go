package weirgate_test

import (
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

// patience bounds every wait. It is long, since only a test that fails spends it.
const patience = time.Minute

func TestMain(m *testing.M) {
	for _, name := range []string{"WEIRGATE_SERVER", "WEIRGATE_TOKEN", "WEIRGATE_TLS_CA"} {
		os.Unsetenv(name)
	}
	m.Run()
}

// A server is the real binary, on a folder and a loopback port of its own.
type server struct {
	t       *testing.T
	binary  string
	folder  string
	flags   []string
	address string
	process *exec.Cmd
}

func startServer(t *testing.T, flags ...string) *server {
	t.Helper()
	binary, err := exec.LookPath(os.Getenv("WEIRGATE"))
	if err != nil {
		leave := t.Skipf
		if os.Getenv("CI") != "" {
			leave = t.Fatalf
		}
		leave("set WEIRGATE to the path of the weirgate binary (%v)", err)
	}
	binary, err = filepath.Abs(binary)
	check(t, err)
	s := &server{t: t, binary: binary, folder: t.TempDir(), flags: flags, address: "127.0.0.1:0"}
	t.Cleanup(s.kill)
	s.start()
	return s
}

var listenAddress = regexp.MustCompile(`(127\.0\.0\.1:[1-9]\d*)\D`)

func (s *server) start() {
	s.t.Helper()
	log, err := os.Create(filepath.Join(s.folder, "log"))
	check(s.t, err)
	defer log.Close()
	process := exec.Command(s.binary, append([]string{"serve", "--data", filepath.Join(s.folder, "data"), "--listen", s.address}, s.flags...)...)
	process.Stdout, process.Stderr = log, log
	check(s.t, process.Start())
	s.process = process
	var said []byte
	if !eventually(func() bool { said, _ = os.ReadFile(log.Name()); return listenAddress.Match(said) }) {
		s.t.Fatalf("the server does not listen: %s", said)
	}
	s.address = string(listenAddress.FindSubmatch(said)[1])
}

func (s *server) kill() {
	if s.process != nil {
		s.process.Process.Kill()
		s.process.Wait()
		s.process = nil
	}
}

// freeze returns once the server has stopped.
func (s *server) freeze() {
	check(s.t, s.process.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(s.process.Process.Pid, nil, syscall.WUNTRACED, nil)
	check(s.t, err)
}

func (s *server) thaw() {
	check(s.t, s.process.Process.Signal(syscall.SIGCONT))
}

func (s *server) run(args ...string) {
	s.t.Helper()
	if output, err := exec.CommandContext(s.t.Context(), s.binary, append(args, "--server", s.address)...).CombinedOutput(); err != nil {
		s.t.Fatalf("%v: %v: %s", args, err, output)
	}
}

// A groupStatus is the part of a group's status that tests look at.
type groupStatus struct {
	LastError string `json:"last_error"`
	TopKeys   []struct {
		Attempt int
		Error   string
	} `json:"top_keys"`
}

// group gives the status of the group "g" of the stream "s".
func (s *server) group() (status groupStatus) {
	s.t.Helper()
	response, err := http.Get("http://" + s.address + "/v1/streams/s/groups/g")
	check(s.t, err)
	defer response.Body.Close()
	check(s.t, json.NewDecoder(response.Body).Decode(&status))
	return status
}

// withKeys gives a client, having written a record of each key to the stream "s".
func (s *server) withKeys(keys ...string) *weirgate.Client {
	s.t.Helper()
	client := connect(s.t, s.address)
	var records []weirgate.NewRecord
	for i, key := range keys {
		records = append(records, weirgate.NewRecord{Key: []byte(key), Value: []byte(strconv.Itoa(i))})
	}
	_, err := client.Produce(s.t.Context(), "s", records...)
	check(s.t, err)
	return client
}

func connect(t *testing.T, servers string, options ...weirgate.Option) *weirgate.Client {
	t.Helper()
	client, err := weirgate.NewClient(servers, options...)
	check(t, err)
	t.Cleanup(func() { check(t, client.Close()) })
	return client
}

func eventually(holds func() bool) bool {
	for start := time.Now(); time.Since(start) < patience; time.Sleep(5 * time.Millisecond) {
		if holds() {
			return true
		}
	}
	return false
}

func next[T any](t *testing.T, channel <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-channel:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func failsWith(t *testing.T, err error, reason weirgate.Reason) {
	t.Helper()
	if failure, ok := errors.AsType[*weirgate.Error](err); !ok || failure.Reason != reason || !errors.Is(err, reason) {
		t.Fatalf("got %#v, want %s", err, reason)
	}
}
