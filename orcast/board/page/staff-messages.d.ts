// The responses of the staff routes. `orcast/schemas/staff.py` describes each field.

export interface StaffStatus {
  staff_id: string;
  name: string;
  role: string | null;
  state: "expected" | "on_call" | "free" | "in_room" | "supervising" | "off_duty" | "sick";
  start: string;
  end: string;
  call_order: number | null;
  rooms: string[];
  source: "advice" | "roster" | "booking" | "coordinator" | null;
  has_had_break: boolean;
}

export interface ReliefAdvice {
  room: string;
  kind: "between_cases" | "during_case" | "finish_case" | "no_relief";
  outgoing_id: string;
  incoming_id: string | null;
  at: string;
  reason: string;
  accepted_at: string | null;
}

export interface StaffAction {
  as_of: string;
  action: "accept" | "move" | "stay_late" | "sick" | "left" | "call_in" | "break_taken" | "undo";
  staff_id: string | null;
  room: string | null;
  until: string | null;
  by: string | null;
}

export interface StaffAdvice {
  as_of: string;
  staff: StaffStatus[];
  reliefs: ReliefAdvice[];
  departures: { staff_id: string; at: string; probability: number }[];
  breaks: { room: string; staff_id: string; start: string; end: string; cover_ids: string[] }[];
  uncovered: { room: string; since: string }[];
  risks: { at: string; team_count: number; expected_room_count: number; probability: number }[];
  entries: StaffAction[];
}

export interface PlannedAssignment {
  room: string;
  expected_end: string;
  name: string | null;
  supervisor_name: string | null;
  shift_end: string | null;
  probability: number | null;
}
