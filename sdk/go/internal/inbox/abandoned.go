package inbox

import (
	"slices"
	"sync"
	"sync/atomic"
)

// Abandoned holds the jobs of one group whose handlers still run after their timeout, so that nothing of their keys
// starts beside them. Inboxes may share one, from any goroutine. Its zero value is empty.
type Abandoned struct {
	mutex sync.Mutex
	jobs  map[key][]*Job
	count atomic.Int64
}

// Count gives the number of jobs.
func (a *Abandoned) Count() int {
	return int(a.count.Load())
}

// Remove says that the handler of a job which [Inbox.AbandonOverdue] gave has returned.
func (a *Abandoned) Remove(job *Job) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	key := job.run.key
	a.jobs[key] = slices.DeleteFunc(a.jobs[key], func(other *Job) bool { return other == job })
	if len(a.jobs[key]) == 0 {
		delete(a.jobs, key)
	}
	a.count.Add(-1)
}

func (a *Abandoned) add(job *Job) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	if a.jobs == nil {
		a.jobs = map[key][]*Job{}
	}
	a.jobs[job.run.key] = append(a.jobs[job.run.key], job)
	a.count.Add(1)
}

// jobOf gives a job that has the key, or nil.
func (a *Abandoned) jobOf(key key) *Job {
	if a.Count() == 0 {
		return nil
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	if jobs := a.jobs[key]; len(jobs) > 0 {
		return jobs[0]
	}
	return nil
}
