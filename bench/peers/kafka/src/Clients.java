import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** The settings that all workloads have in common. */
final class Clients {
    /** Short, so that an idle consumer soon sees that another has had the last record. */
    static final Duration POLL = Duration.ofMillis(10);
    /** A run that makes no progress for this long has failed. */
    static final Duration PATIENCE = Duration.ofSeconds(60);

    static final Map<String, Object> FAST_FETCHES = Map.of(
            // Kafka's share consumer perf tool sets these two.
            "receive.buffer.bytes", 2 << 20,
            "check.crcs", false,
            // With one partition, the default of 1 MiB would be the size of a whole fetch.
            "max.partition.fetch.bytes", 8 << 20);

    private Clients() {}

    static Map<String, Object> consumerSettings(Request request, String group) {
        var settings = new HashMap<>(FAST_FETCHES);
        settings.put("bootstrap.servers", request.text("broker"));
        settings.put("group.id", group);
        settings.put("key.deserializer", ByteArrayDeserializer.class);
        settings.put("value.deserializer", ByteArrayDeserializer.class);
        return settings;
    }

    static Admin admin(Request request) {
        return Admin.create(Map.of("bootstrap.servers", request.text("broker")));
    }
}
