import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** This is the policy of `dev/kafka --policy`. It refuses the kinds of thing that managed services do. */
public class Policy implements CreateTopicPolicy {
    private static final Set<String> FIXED = Set.of("unclean.leader.election.enable", "message.timestamp.type");

    @Override
    public void validate(RequestMetadata topic) {
        Map<String, String> settings = topic.configs();
        require(topic.numPartitions() == null || topic.numPartitions() <= 50, "at most 50 partitions");
        require(FIXED.stream().noneMatch(settings::containsKey), "no change to " + FIXED);
        require(number(settings, "segment.bytes", Long.MAX_VALUE) >= 50 << 20, "a segment.bytes of at least 50 MiB");
        require(number(settings, "max.message.bytes", 0) <= 2 << 20, "a max.message.bytes of at most 2 MiB");
    }

    private static long number(Map<String, String> settings, String name, long otherwise) {
        return settings.containsKey(name) ? Long.parseLong(settings.get(name)) : otherwise;
    }

    private static void require(boolean holds, String rule) {
        if (!holds) {
            throw new PolicyViolationException("the policy asks for " + rule);
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
