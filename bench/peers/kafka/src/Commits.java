import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;

/** Callers that each commit offsets in turn, for a group of their own. */
final class Commits {
    private Commits() {}

    static Map<String, ?> measure(Request request) throws ExecutionException, InterruptedException {
        int callers = request.number("callers");
        int each = request.number("each");
        var partition = new TopicPartition(request.text("topic"), 0);
        var consumers = new ArrayList<KafkaConsumer<byte[], byte[]>>();
        var threads = Executors.newFixedThreadPool(callers);
        try {
            var warmUps = new ArrayList<Callable<Object>>();
            var runs = new ArrayList<Callable<Object>>();
            for (int caller = 0; caller < callers; caller++) {
                var consumer = connect(request, caller);
                consumers.add(consumer);
                consumer.assign(List.of(partition));
                warmUps.add(Executors.callable(() -> commitInTurn(consumer, partition, 0, 0)));
                runs.add(Executors.callable(() -> commitInTurn(consumer, partition, 1, each)));
            }
            for (var warmUp : threads.invokeAll(warmUps)) {
                warmUp.get();
            }

            long started = System.nanoTime();
            var finished = threads.invokeAll(runs);
            double seconds = (System.nanoTime() - started) / 1e9;

            for (int caller = 0; caller < callers; caller++) {
                finished.get(caller).get();
                var committed = consumers.get(caller).committed(Set.of(partition)).get(partition);
                if (committed == null || committed.offset() != each) {
                    throw new IllegalStateException("caller " + caller + " read back " + committed + ", not " + each);
                }
            }
            return Map.of("seconds", seconds);
        } finally {
            threads.shutdown();
            consumers.forEach(KafkaConsumer::close);
        }
    }

    private static KafkaConsumer<byte[], byte[]> connect(Request request, int caller) {
        var settings = Clients.consumerSettings(request, request.text("group") + "-" + caller);
        settings.put("enable.auto.commit", false);
        return new KafkaConsumer<>(settings);
    }

    private static void commitInTurn(KafkaConsumer<?, ?> consumer, TopicPartition partition, int first, int last) {
        for (int offset = first; offset <= last; offset++) {
            consumer.commitSync(Map.of(partition, new OffsetAndMetadata(offset)));
        }
    }
}
