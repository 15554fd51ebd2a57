package influxdb

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

// server is the far end of a Sink.
type server struct {
	client         *http.Client
	url, host      string
	user, password string
}

// refusal is an answer that the same batch would get again.
type refusal struct{ error }

// setupError is an answer that lasts until someone mends the configuration or
// the server. The points are kept for then, but Close does not wait for it.
type setupError struct{ error }

func newServer(endpoint *url.URL, user, password string, timeout time.Duration) *server {
	if user == "" && password == "" && endpoint.User != nil {
		user = endpoint.User.Username()
		password, _ = endpoint.User.Password()
	}
	endpoint.User = nil
	return &server{
		url: endpoint.String(), host: endpoint.Host, user: user, password: password,
		client: &http.Client{
			Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: 2 * time.Minute},
			Timeout:   timeout,
			// Following one would turn the POST into a GET, and lose the points unseen.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
}

func (s *server) post(ctx context.Context, lines []byte) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url, bytes.NewReader(lines))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "text/plain; charset=utf-8")
	if s.user != "" || s.password != "" {
		request.SetBasicAuth(s.user, s.password)
	}
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(response.Body, 4096)) // only for the message
	status := response.StatusCode
	if status/100 == 2 {
		return nil
	}
	err = fmt.Errorf("%s answered %s: %.300q", s.host, response.Status, bytes.TrimSpace(body))
	switch {
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return &setupError{fmt.Errorf("%w; check ProfileInfluxDBUser and ProfileInfluxDBPass", err)}
	case status == http.StatusNotFound, status/100 == 3, bytes.Contains(body, []byte("retention policy not found")):
		return &setupError{fmt.Errorf("%w; check ProfileInfluxDBHost, ProfileInfluxDBDatabase and ProfileInfluxDBRTPolicy", err)}
	case status/100 == 4 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests:
		return &refusal{err}
	}
	return err
}
