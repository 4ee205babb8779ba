import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;

/** A consumer group of one, which handles its records in turn. */
final class PlainGroup {
    private PlainGroup() {}

    static KafkaConsumer<byte[], byte[]> join(Request request, int handlerMillis) {
        var settings = Clients.consumerSettings(request, request.text("group"));
        settings.put("auto.offset.reset", "earliest");
        // Only handled records may be committed.
        settings.put("enable.auto.commit", false);
        // Large polls cost less, but a slow handler must get through one within max.poll.interval.ms.
        settings.put("max.poll.records", Math.max(1, 10_000 / (1 + handlerMillis)));
        var consumer = new KafkaConsumer<byte[], byte[]>(settings);
        consumer.subscribe(List.of(request.text("topic")));
        return consumer;
    }

    static Map<String, ?> read(Request request) throws InterruptedException {
        int records = request.number("records");
        int handlerMillis = request.number("handler_ms");
        var tally = new Tally(records);
        try (var consumer = join(request, handlerMillis)) {
            while (!tally.isComplete()) {
                for (var record : consumer.poll(Clients.POLL)) {
                    tally.add(record.offset());
                    if (handlerMillis > 0) {
                        Thread.sleep(handlerMillis);
                    }
                    if (tally.isComplete()) {
                        break;
                    }
                }
                tally.failIfStalled();
            }
            consumer.commitSync(Map.of(new TopicPartition(request.text("topic"), 0), new OffsetAndMetadata(records)));
            return tally.stopClock();
        }
    }
}
