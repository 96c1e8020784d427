<?xml version="1.0"?>
<!-- Jobs share the task slots, so that a long rewrite of one table holds up no MERGE into another. -->
<allocations>
  <pool name="default">
    <schedulingMode>FAIR</schedulingMode>
  </pool>
</allocations>
