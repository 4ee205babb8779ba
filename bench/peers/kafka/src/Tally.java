import java.time.Duration;
import java.util.BitSet;
import java.util.Map;

/** Counts each offset once, however often it is delivered. Its clock starts at the first, to leave out the joining. */
final class Tally {
    private final int wanted;
    private final BitSet seen;
    private int records;
    private long sum;
    private long started;
    private int recordsAtLastCheck;
    private long lastProgress = System.nanoTime();

    Tally(int wanted) {
        this.wanted = wanted;
        seen = new BitSet(wanted);
    }

    void add(long offset) {
        if (records == 0) {
            started = System.nanoTime();
        }
        int bit = Math.toIntExact(offset);
        if (!seen.get(bit)) {
            seen.set(bit);
            records++;
            sum += offset + 1;
        }
    }

    int records() {
        return records;
    }

    boolean isComplete() {
        return records >= wanted;
    }

    /** Looks at the clock only when asked, which is once a poll, so that a record does not pay for it. */
    boolean hasStalledFor(Duration time) {
        if (records > recordsAtLastCheck) {
            recordsAtLastCheck = records;
            lastProgress = System.nanoTime();
        }
        return System.nanoTime() - lastProgress > time.toNanos();
    }

    void failIfStalled() {
        if (hasStalledFor(Clients.PATIENCE)) {
            throw new IllegalStateException("only " + records + " of " + wanted + " records came");
        }
    }

    Map<String, ?> stopClock() {
        return Map.of("seconds", (System.nanoTime() - started) / 1e9, "records", records, "sum", sum);
    }
}
