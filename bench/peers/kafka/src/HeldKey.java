import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/** How far the other keys get, while no record of one key can be finished. */
final class HeldKey {
    private static final byte[] KEY = "held-key".getBytes(StandardCharsets.UTF_8);
    private static final Duration QUIET = Duration.ofSeconds(3);

    private HeldKey() {}

    /** The held records stay in the log, and are not lost as long as nothing is committed. */
    static Map<String, ?> inPlainGroup(Request request) {
        var others = new Tally(request.number("records"));
        try (var consumer = PlainGroup.join(request, 0)) {
            while (goesOn(others, Long.MAX_VALUE)) {
                for (var record : consumer.poll(Clients.POLL)) {
                    if (!isHeld(record)) {
                        others.add(record.offset());
                    }
                }
            }
        }
        return answer(others, "it reads on, but cannot commit past the held record, so a restart repeats them all");
    }

    /** Held records are renewed: released ones would be dropped at the limit of deliveries. */
    static Map<String, ?> inShareGroup(Request request) throws ExecutionException, InterruptedException {
        ShareGroup.configure(request);
        var others = new Tally(request.number("records"));
        try (var consumer = ShareGroup.join(request, "explicit", 1)) {
            while (goesOn(others, ShareGroup.RECORD_LOCKS / 2)) {
                for (var record : consumer.poll(Clients.POLL)) {
                    if (isHeld(record)) {
                        consumer.acknowledge(record, AcknowledgeType.RENEW);
                    } else {
                        others.add(record.offset());
                        consumer.acknowledge(record, AcknowledgeType.ACCEPT);
                    }
                }
                ShareGroup.commit(consumer);
            }
        }
        var limit = "share.partition.max.record.locks, at its highest: " + ShareGroup.RECORD_LOCKS + " offsets";
        return answer(others, others.isComplete() ? "all were handled" : limit);
    }

    private static boolean isHeld(ConsumerRecord<byte[], byte[]> record) {
        return Arrays.equals(record.key(), KEY);
    }

    /** Before it has handled the least that it should, a silence is taken for a slow machine. */
    private static boolean goesOn(Tally others, long least) {
        others.failIfStalled();
        return !others.isComplete() && (others.records() < least || !others.hasStalledFor(QUIET));
    }

    private static Map<String, ?> answer(Tally others, String why) {
        return Map.of("others", others.records(), "why", why);
    }
}
