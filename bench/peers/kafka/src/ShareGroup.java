import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;

/** A share group, whose broker keeps the state of each record. */
final class ShareGroup {
    /** The most that Kafka allows. More locks make for fewer round trips than the default of 2,000. */
    static final int RECORD_LOCKS = 10_000;

    private static final int MAX_RUNS = 3;

    private static final class UnacknowledgedException extends IllegalStateException {
        private static final long serialVersionUID = 1L;

        UnacknowledgedException(long records) {
            super(records + " records are left without an acknowledgement");
        }
    }

    private ShareGroup() {}

    static KafkaShareConsumer<byte[], byte[]> join(Request request, String acknowledgementMode, int members) {
        var settings = Clients.consumerSettings(request, request.text("group"));
        settings.put("share.acknowledgement.mode", acknowledgementMode);
        // Together the members can use every lock, and none takes them all.
        settings.put("max.poll.records", RECORD_LOCKS / members);
        // The last acknowledgements would queue behind a fetch that waits 500 ms at the end of the topic.
        settings.put("fetch.max.wait.ms", 10);
        var consumer = new KafkaShareConsumer<byte[], byte[]>(settings);
        consumer.subscribe(List.of(request.text("topic")));
        return consumer;
    }

    static void configure(Request request) throws ExecutionException, InterruptedException {
        var group = new ConfigResource(ConfigResource.Type.GROUP, request.text("group"));
        var changes = List.of(
                set("share.auto.offset.reset", "earliest"),
                set("share.partition.max.record.locks", String.valueOf(RECORD_LOCKS)));
        try (var admin = Clients.admin(request)) {
            admin.incrementalAlterConfigs(Map.of(group, changes)).all().get();
            // The broker learns of the change a little after the controller has confirmed it.
            var wanted = changes.stream().map(AlterConfigOp::configEntry).toList();
            while (true) {
                var known = admin.describeConfigs(List.of(group)).all().get().get(group);
                if (wanted.stream().allMatch(entry -> entry.value().equals(known.get(entry.name()).value()))) {
                    return;
                }
                Thread.sleep(10);
            }
        }
    }

    private static AlterConfigOp set(String name, String value) {
        return new AlterConfigOp(new ConfigEntry(name, value), AlterConfigOp.OpType.SET);
    }

    /** Kafka now and then leaves records without their acknowledgements. A new group repeats such a run. */
    static Map<String, ?> read(Request request) throws ExecutionException, InterruptedException {
        var group = request.text("group");
        for (int run = 1; ; run++) {
            try {
                return readOnce(request.with("group", group + "-" + run));
            } catch (UnacknowledgedException failure) {
                if (run == MAX_RUNS) {
                    throw failure;
                }
                System.err.println("the share group runs again, because " + failure.getMessage());
            }
        }
    }

    private static Map<String, ?> readOnce(Request request) throws ExecutionException, InterruptedException {
        configure(request);
        int members = request.number("consumers", 1);
        var tally = new Tally(request.number("records"));
        var consumers = new ArrayList<KafkaShareConsumer<byte[], byte[]>>();
        var threads = Executors.newFixedThreadPool(members);
        try {
            while (consumers.size() < members) {
                consumers.add(join(request, "implicit", members));
            }
            var runs = consumers.stream().map(consumer -> Executors.callable(() -> drain(consumer, tally))).toList();
            for (var run : threads.invokeAll(runs)) {
                run.get();
            }
            var answer = tally.stopClock();
            long unacknowledged = lag(request);
            if (unacknowledged != 0) {
                throw new UnacknowledgedException(unacknowledged);
            }
            return answer;
        } finally {
            threads.shutdown();
            consumers.forEach(KafkaShareConsumer::close);
        }
    }

    private static void drain(KafkaShareConsumer<?, ?> consumer, Tally tally) {
        long own = 0;
        for (boolean isComplete = false; !isComplete; ) {
            var records = consumer.poll(Clients.POLL);
            own += records.count();
            synchronized (tally) {
                records.forEach(record -> tally.add(record.offset()));
                tally.failIfStalled();
                isComplete = tally.isComplete();
            }
        }
        commit(consumer);
        if (own == 0) {
            System.err.println("a member of the share group was given no record, so it ran as a smaller group");
        }
    }

    /** Acknowledgements that go with a poll fail silently. A callback would tell, but at a cost for each record. */
    static long lag(Request request) throws ExecutionException, InterruptedException {
        var group = request.text("group");
        try (var admin = Clients.admin(request)) {
            var listed = admin.listShareGroupOffsets(Map.of(group, new ListShareGroupOffsetsSpec()));
            var partition = new TopicPartition(request.text("topic"), 0);
            return listed.partitionsToOffsetInfo(group).get().get(partition).lag().orElseThrow();
        }
    }

    static void commit(KafkaShareConsumer<?, ?> consumer) {
        for (var failure : consumer.commitSync().values()) {
            if (failure.isPresent()) {
                throw failure.get();
            }
        }
    }
}
